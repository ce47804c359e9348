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
from detector_ood.cli.detectors import load_detector
from detector_ood.core.errors import OODError, printable, require
from detector_ood.core.files import refuse_overwriting
from detector_ood.core.outputs import PICTURE, PREDICTIONS
from detector_ood.data.images import checked_image_id, files_below, images_among, in_mode, read_image
from detector_ood.data.locate import folded
from detector_ood.reports.pictures import Box, annotated, as_jpeg

# In the public domain or CC0, and part of scikit-image's wheel.
_SAMPLES = ("astronaut.png", "chelsea.png", "coffee.png", "retina.jpg")
_MARK = ".ood.jpg"  # so that a second run does not take its own pictures for photos
_LONGEST_STEM = 200  # bytes
log = logging.getLogger(__name__)


def sample_photos() -> list[Path]:
    folder = Path(require("skimage", "scikit-image").__path__[0], "data")
    return [folder / name for name in _SAMPLES]


def _files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    notes: Counter[str] = Counter()
    for path in paths:
        found = images_among(files_below(path), notes) if path.is_dir() else [path]
        found = [each for each in found if not (path.is_dir() and each.name.endswith(_MARK))]
        if not found or not path.exists():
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
    refuse_overwriting([*pictures, listing], [*files, flow])
    PREDICTIONS.check(listing)
    for file, picture in zip(files, pictures, strict=True):
        PICTURE.check(picture)
        checked_image_id(file)
    adapter = adapter_for(load_detector(detector, device)[0])
    adapter.check_eval_mode()
    scorer, results = HeadScorer(adapter, flow, rate), []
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
