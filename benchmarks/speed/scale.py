"""Start-up, and inputs far larger than usual."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.speed.head import logits
from benchmarks.speed.timing import seconds
from detector_ood import OODHead, Records, Tracks, fit_ood
from detector_ood.api.scorer import SHIPPED
from detector_ood.core.provenance import DetectorInfo
from detector_ood.records.store import Manifest, RecordStore

_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"


def python(program: str) -> str:
    start = time.perf_counter()
    output = subprocess.run(
        [sys.executable, "-c", f"{_PEAK}\n{program}"], check=True, stdout=subprocess.PIPE, text=True
    )
    return f"{time.perf_counter() - start:.2f} s, {int(output.stdout.split()[-1]) / 1e6:.2f} GB at most"


def command(*arguments: object) -> str:
    return python(f"from detector_ood.cli.main import main; main({list(map(str, arguments))})")


def write_records(folder: Path, count: int, sizes: dict[str, int], unknown_share: float) -> None:
    """Ten boxes an image, in 15 classes."""
    names, rows = list(map(str, range(15))), 100_000
    detector = DetectorInfo("Synthetic", names, "softmax", (0, 15), [[1.0] * 8])
    store = RecordStore.create_or_resume(
        folder, Manifest(detector, names, ["logits", *sizes], None, 0.2, "", count // rows)
    )
    points, labels = logits(rows, 16)
    for shard in range(count // rows):
        random = np.random.default_rng([shard, count])
        unknown = random.random(rows) < unknown_share
        arrays = {
            "boxes": np.tile(np.float32([0, 0, 9, 9]), (rows, 1)),
            "scores": random.random(rows, np.float32),
            "labels": labels.int().numpy(),
            "truth": labels.int().numpy(),
            "outcome": (2 * unknown).astype(np.int8),
            "image": np.arange(rows, dtype=np.int32) // 10,
            "object": np.zeros(rows, np.int32),
            "twin": np.full(rows, -1, np.int32),
            "scenes": random.random((rows // 10, 64)).astype(np.float16),
            "unknown_objects": unknown.reshape(-1, 10).any(1).astype(np.int32),
            "image_ids": random.integers(2**62, size=rows // 10),
            "views.logits": (points + torch.randn_like(points) * (0.3 + torch.from_numpy(unknown)[:, None])).numpy(),
            **{f"views.{name}": random.random((rows, size), np.float32) for name, size in sizes.items()},
        }
        arrays |= {f"twins.{name}": arrays[f"views.{name}"][:0] for name in ("logits", *sizes)}
        store.write_shard(shard, arrays, [f"{shard}/{image}.jpg" for image in range(rows // 10)])


def startup() -> Iterator[str]:
    """Wall-clock time before any work is done."""
    yield f"--help: {command('--help')}"
    [path] = SHIPPED.glob("*.safetensors")
    start = time.perf_counter()
    OODHead.load(path)
    yield f"DETR's head ({path.stat().st_size / 1e6:.1f} MB) loads in {time.perf_counter() - start:.3f} s"


def evaluation() -> Iterator[str]:
    """`detector-ood eval` on a million boxes: a flow and softmax, with intervals."""
    with TemporaryDirectory() as folder:
        write_records(Path(folder, "test"), 1_000_000, {}, unknown_share=0.2)
        points, labels = logits(5000, 16)
        OODHead.fit({"logits": points}, labels, recipe="paper").save(flow := Path(folder, "flow.safetensors"))
        yield command("eval", Path(folder, "test"), "--flow", flow)


def large_fit() -> Iterator[str]:
    """`detector-ood fit` on ten million boxes, whose views take 13.5 GB."""
    with TemporaryDirectory() as folder:
        write_records(Path(folder, "train"), 10_000_000, {"backbone": 256, "mid": 64, "size": 1}, unknown_share=0)
        yield command("fit", Path(folder, "train"), "-o", Path(folder, "flow.safetensors"))


def large_annotations() -> Iterator[str]:
    """`load_dataset` on a file like COCO train2017's: 118,000 images, 860,000 boxes with polygons."""
    with TemporaryDirectory() as folder:
        for image in range(118_000):
            if image % 50_000 == 0:
                Image.new("RGB", (64, 48)).save(original := Path(folder, f"{image}.jpg"))
            else:
                Path(folder, f"{image}.jpg").hardlink_to(original)
        box = {"category_id": 1, "bbox": [1.5, 2.5, 30.5, 20.5], "iscrowd": 0, "segmentation": [[123.45] * 54]}
        content = {
            "images": [{"id": each, "file_name": f"{each}.jpg", "width": 64, "height": 48} for each in range(118_000)],
            "annotations": [{"id": each, "image_id": each % 118_000, **box} for each in range(860_000)],
            "categories": [{"id": 1, "name": "cat"}],
        }
        (path := Path(folder, "train.json")).write_text(json.dumps(content))
        yield f"{path.stat().st_size / 1e6:.0f} MB: " + python(
            f"import detector_ood; detector_ood.load_dataset({str(path)!r})"
        )


def field() -> Iterator[str]:
    """`discover` and `teach`, on records with YOLOv5n's widths."""
    sizes = {"backbone": 256, "mid": 128, "size": 1}
    with TemporaryDirectory() as folder:
        for count in (100_000, 1_000_000):
            write_records(path := Path(folder, str(count)), count, sizes, unknown_share=0.02)
            if not (flow := Path(folder, "flow.safetensors")).exists():
                fit_ood(Records.load(path)[:3000]).save(flow)
            call = f"detector_ood.discover({str(path)!r}, {str(flow)!r}, second_network='none')"
            yield f"`discover`, {count:,} boxes: " + python(f"import detector_ood; {call}")
        head, records = OODHead.load(flow), Records.load(Path(folder, "100000"))
        for count in (100, 1000):
            yield f"`teach`, {count:,} boxes: {seconds(partial(head.teach, records[:count])):.2f} s"


def tracks() -> Iterator[str]:
    """`Tracks.update` with 100 tracks, one of which is replaced in each frame."""
    judge, p_values = Tracks(OODHead.load(next(SHIPPED.glob("*.safetensors")))), np.random.default_rng(0).random(100)
    ids, sizes, start = np.arange(100), [], time.process_time()
    for frame in range(1_000_000):
        judge.update(ids + frame, p_values)
        if frame in (1023, 999_999):
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    yield f"{time.process_time() - start:.0f} microseconds; {sizes[1] - sizes[0]:+.1f} MB over a million frames"
