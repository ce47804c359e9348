"""The work of `detector-ood predict`."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from PIL.Image import Image

from detector_ood.api.scorer import HeadScorer
from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.cli.boxes import boxes_of
from detector_ood.cli.detectors import load_detector
from detector_ood.cli.video import predict_video
from detector_ood.core.errors import OODError, printable, require
from detector_ood.core.files import refuse_overwriting
from detector_ood.core.outputs import PICTURE, PREDICTIONS
from detector_ood.data.images import checked_image_id, files_below, images_among, in_mode, read_image
from detector_ood.data.locate import folded
from detector_ood.data.video import is_camera, is_video
from detector_ood.reports.pictures import Box, annotated, as_jpeg
from detector_ood.reports.video import Outputs

# In the public domain or CC0, and part of scikit-image's wheel.
_SAMPLES = ("astronaut.png", "chelsea.png", "coffee.png", "retina.jpg")
_MARK = ".ood.jpg"  # so that a second run does not take its own pictures for photos
_LONGEST_STEM = 200  # bytes
log = logging.getLogger(__name__)


def sample_photos() -> list[Path]:
    folder = Path(require("skimage", "scikit-image").__path__[0], "data")
    return [folder / name for name in _SAMPLES]


def _moves(path: Path) -> bool:
    return is_video(path) or is_camera(path)


def _is_drawn(path: Path) -> bool:
    return path.name.endswith((_MARK, ".ood.mp4")) or path.parent.suffix == ".crops"


def _files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    notes: Counter[str] = Counter()
    for path in paths:
        found = [path]
        if path.is_dir():
            below = [each for each in files_below(path) if not _is_drawn(each)]
            found = [*images_among(below, notes), *filter(is_video, below)]
        if not found or not (path.exists() or is_camera(path)):
            unread = "".join(f" It has {count:,} {note}." for note, count in notes.items())
            raise OODError(
                f"{path} {'holds no images' if path.exists() else 'does not exist'}.{unread or ' Check the path.'}"
            )
        files += found
    for note, count in notes.items():
        log.warning("%s %s", f"{count:,}", note)
    return list(dict.fromkeys(files))


def _picture_names(files: Sequence[Path]) -> list[str]:
    """Named after their photos, and numbered where two would be called the same on any file system."""
    stems = [file.stem.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore") for file in files]
    uses, names = Counter(map(folded, stems)), []
    for number, stem in enumerate(stems, 1):
        if uses[folded(stem)] > 1:
            while uses[folded(stem := f"{stem}.{number}")]:
                pass
            uses[folded(stem)] = 1
        names.append(stem + _MARK)
    return names


@torch.no_grad()
def _boxes(adapter: Adapter, scorer: HeadScorer, image: Image, min_confidence: float) -> list[Box]:
    [found] = adapter.checked(adapter.detect([image], scorer.views, min_confidence))
    found = found[found.scores >= min_confidence]
    [scores] = scorer([found])
    return boxes_of(found, scores, scorer, image.size)


def predict_files(
    paths: Sequence[Path],
    detector: str,
    flow: Path | None,
    out: Path,
    min_confidence: float,
    rate: float,
    device: str | None,
) -> None:
    files, listing = _files(paths), out / "predictions.json"
    videos, files = ([each for each in files if _moves(each) == moves] for moves in (True, False))
    films = [Outputs.of(out, name.removesuffix(_MARK)) for name in _picture_names(videos)]
    refuse_overwriting([each.video for each in films], videos)
    for each, video in zip(films, videos, strict=True):
        each.check(video)
    pictures = [out / name for name in _picture_names(files)]
    refuse_overwriting([*pictures, listing], [*files, flow])
    PREDICTIONS.check(listing)
    for file, picture in zip(files, pictures, strict=True):
        PICTURE.check(picture)
        checked_image_id(file)
    adapter = adapter_for(load_detector(detector, device)[0])
    adapter.check_eval_mode()
    scorer, results = HeadScorer(adapter, flow, rate), []
    for video, outputs in zip(videos, films, strict=True):
        predict_video(video, scorer, outputs, min_confidence)
    if not files:
        return
    for file, picture in zip(files, pictures, strict=True):
        image = read_image(file, adapter.image_mode)
        boxes = _boxes(adapter, scorer, image, min_confidence)
        PICTURE.write(picture, as_jpeg(annotated(in_mode(image, "RGB"), boxes)))
        results.append({"image": str(file), "picture": str(picture), "boxes": msgspec.to_builtins(boxes)})
        flagged = [box for box in boxes if box.is_ood]
        weak = sum(box.ood_p_value == 1 for box in boxes)
        summary = f"{len(boxes) - len(flagged) - weak} familiar, {len(flagged)} unknown"
        print(printable(f"{file.name}: {summary}" + (f", {weak} too weak to judge" if weak else "")))
        for box in flagged:
            why = ", ".join(f"{view} {share:.0%}" for view, share in box.view_shares.items() if share)
            called = f"called {box.label} at {box.confidence:.0%}{box.resemblance}"
            print(printable(f"  {called}; p = {box.ood_p_value:.2g} ({why})"))
    PREDICTIONS.write(listing, json.dumps(results, indent=2))  # unlike msgspec, it keeps names that are not UTF-8
    print(printable(f"The pictures and predictions.json are in {out}"))
