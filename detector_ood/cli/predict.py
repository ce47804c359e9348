"""The work of `detector-ood predict`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from PIL.Image import Image

from detector_ood.api.scorer import HeadScorer
from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.cli.detectors import load_detector
from detector_ood.core.errors import OODError, printable, require
from detector_ood.core.files import check_writable, refuse_overwriting, write_whole
from detector_ood.data.images import checked_image_id, files_below, is_image, read_image
from detector_ood.reports.pictures import Box, annotated, as_jpeg

# In the public domain or CC0, and part of scikit-image's wheel.
_SAMPLES = ("astronaut.png", "chelsea.png", "coffee.png", "retina.jpg")
_MARK = ".ood.jpg"  # no photo of the user's is called so, and a second run can tell its own pictures


def sample_photos() -> list[Path]:
    folder = Path(require("skimage", "scikit-image").__path__[0], "data")
    return [folder / name for name in _SAMPLES]


def _files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        found = (
            [each for each in files_below(path) if is_image(each) and not each.name.endswith(_MARK)]
            if path.is_dir()
            else [path]
        )
        if not found or not path.exists():
            raise OODError(f"{path} {'holds no images' if path.exists() else 'does not exist'}. Check the path.")
        files += found
    return list(dict.fromkeys(files))


def _picture_names(files: Sequence[Path]) -> list[str]:
    """Named after their photos, and numbered where two would be called the same."""
    uses = Counter(file.stem.casefold() for file in files)
    return [
        f"{file.stem}{'' if uses[file.stem.casefold()] == 1 else f'.{number}'}{_MARK}"
        for number, file in enumerate(files, 1)
    ]


@torch.no_grad()
def _boxes(adapter: Adapter, scorer: HeadScorer, image: Image, min_confidence: float) -> list[Box]:
    [found] = adapter.checked(adapter.detect([image], scorer.views, min_confidence))
    found = found[found.scores >= min_confidence]
    [scores] = scorer([found])
    names = scorer.head.info.class_names if scorer.head.info.detector else adapter.class_names or ()
    corners = found.boxes.float().nan_to_num().clamp(min=0).cpu().minimum(torch.tensor(image.size * 2))
    shares = scores.shares()
    return [
        Box(
            [round(value, 1) for value in corners[row].tolist()],
            names[label] if label < len(names) else str(label),
            found.scores[row].item(),
            scores.log_likelihood[row].item(),
            scores.p_value[row].item(),
            bool(scores.is_ood[row]),
            {view: round(share[row].item(), 3) for view, share in shares.items()},
            None if scores.looks_like is None else str(scores.looks_like[row]) or None,
        )
        for row, label in enumerate(found.labels.tolist())
    ]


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
    pictures = [out / name for name in _picture_names(files)]
    check_writable(listing)
    refuse_overwriting([*pictures, listing], [*files, flow])
    for file in files:
        checked_image_id(file)
    adapter = adapter_for(load_detector(detector, device)[0])
    adapter.check_eval_mode()
    scorer, results = HeadScorer(adapter, flow, rate), []
    for file, picture in zip(files, pictures, strict=True):
        image = read_image(file)
        boxes = _boxes(adapter, scorer, image, min_confidence)
        write_whole(picture, as_jpeg(annotated(image, boxes)))
        results.append({"image": printable(file), "picture": printable(picture), "boxes": boxes})
        flagged = [box for box in boxes if box.is_ood]
        weak = sum(box.ood_p_value == 1 for box in boxes)
        summary = f"{len(boxes) - len(flagged) - weak} familiar, {len(flagged)} unknown"
        print(printable(f"{file.name}: {summary}" + (f", {weak} too weak to judge" if weak else "")))
        for box in flagged:
            why = ", ".join(f"{view} {share:.0%}" for view, share in box.view_shares.items() if share)
            called = f"called {box.label} at {box.confidence:.0%}{box.resemblance}"
            print(printable(f"  {called}; p = {box.ood_p_value:.2g} ({why})"))
    write_whole(listing, msgspec.json.format(msgspec.json.encode(results)))
    print(printable(f"The pictures and predictions.json are in {out}"))
