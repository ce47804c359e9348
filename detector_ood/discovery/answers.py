"""Files of answers: those that the review page saves, and COCO files from a labelling tool."""

import base64
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, NamedTuple
from urllib.parse import unquote

import msgspec
import numpy as np
import torch
from torch import Tensor

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import MIB, read_text
from detector_ood.core.names import name_key
from detector_ood.core.outputs import Kind
from detector_ood.core.provenance import DetectorInfo
from detector_ood.data.coco import coco_objects
from detector_ood.data.images import is_image
from detector_ood.data.locate import Namesakes
from detector_ood.records.matching import MIN_IOU, overlaps
from detector_ood.records.records import Records

log = logging.getLogger(__name__)
FORMAT = "detector-ood answers 1"
FINE, UNKNOWN = "fine", "unknown"
FINE_WORDS = (FINE, "familiar")
_UNREVIEWED = re.compile(r"group \d+\b.*")
_MAX_BYTES = 1024 * MIB


class Judged(msgspec.Struct):
    image: str
    image_id: str  # as text, since JavaScript would round it
    box: list[float]
    label: Annotated[int, msgspec.Meta(ge=0, lt=100_000)]
    views: bytes  # float16, side by side
    unknown: str | None  # its name, or None if it is fine


class AnswersFile(msgspec.Struct):
    format: str
    detector: DetectorInfo
    view_sizes: dict[str, int]
    boxes: list[Judged]

    def views(self, boxes: list[Judged]) -> dict[str, Tensor]:
        values = torch.from_numpy(np.stack([np.frombuffer(each.views, "<f2") for each in boxes]).astype(np.float32))
        return dict(zip(self.view_sizes, values.split(list(self.view_sizes.values()), 1), strict=True))


def packed(views: Mapping[str, Tensor]) -> list[str]:
    """Each box's views as the page hands them back."""
    values = torch.cat(list(views.values()), 1).clamp(-6e4, 6e4).numpy().astype("<f2")
    return [base64.b64encode(row.tobytes()).decode() for row in values]


def is_from_page(path: Path) -> bool:
    return Kind("answers", (b'"detector-ood answers ',)).recognises(path)


def read_page_answers(path: Path) -> AnswersFile:
    try:
        content = msgspec.json.decode(read_text(path, _MAX_BYTES), type=AnswersFile)
        if content.format != FORMAT:
            raise ValueError(f"its format is {content.format!r}; upgrade detector-ood")
        width = 2 * sum(content.view_sizes.values())
        if any(each.label >= len(content.detector.class_names) for each in content.boxes):
            raise ValueError("a box has a label that the detector lacks")
        if any(len(each.views) != width or not each.image_id.isdecimal() for each in content.boxes):
            raise ValueError("a box is incomplete")
    except (ValueError, RecursionError) as error:
        raise OODError(f"{path} is not a whole file of answers ({error}). Save it again from the page.") from error
    return content


class Verdicts(NamedTuple):
    unknown: dict[str, list[int]]  # rows of the records, by name
    fine: list[int]


def read_coco_answers(path: Path, records: Records) -> Verdicts:
    """A box called `fine`, or by the detector's own label for it, is fine. One of a class that it lacks is unknown."""
    known, verdicts = set(map(name_key, records.detector.class_names)), Verdicts(defaultdict(list), [])
    notes: Counter[str] = Counter()
    for name, row in _matches(path, records, notes):
        if name_key(name) in (*FINE_WORDS, name_key(records.detector.class_names[records.labels[row]])):
            verdicts.fine.append(row)
        elif name_key(name) in known:
            notes["are of another class that the detector knows"] += 1
        else:
            verdicts.unknown[name].append(row)
    for note, count in notes.items():
        log.warning("%r: %s boxes %s, and teach nothing", path.name, f"{count:,}", note)
    return verdicts


def _matches(path: Path, records: Records, notes: Counter[str]) -> Iterator[tuple[str, int]]:
    images = {Path(still_name(each)): index for index, each in enumerate(records.image_paths)}
    namesakes, order = Namesakes(images), records.image.argsort(kind="stable")
    starts = records.image[order].searchsorted(np.arange(len(records.image_paths) + 1))
    for written, _, objects in coco_objects(path)[1]:
        reviewed = [each for each in objects if not _UNREVIEWED.fullmatch(name_key(each.name))]
        notes.update(["still have their group's label"] * (len(objects) - len(reviewed)))
        # Label Studio writes a URL, or puts a hash before the name of an uploaded file.
        file = PureWindowsPath(unquote(written).rpartition("?d=")[2])
        stems = PureWindowsPath(written).stem, file.stem, re.sub(r"^[0-9a-f]{8}(-|__)", "", file.stem)
        found = next(filter(None, (namesakes.of(file, stem) for stem in stems)), [])
        found = [each for each in found if each.suffix == file.suffix] or found
        if len(found) > 1 and reviewed:
            raise OODError(f"{path}: {written!r} could be any of {listing(found)}. Keep the folders in its name.")
        rows = order[starts[images[found[0]]] : starts[images[found[0]] + 1]] if found else order[:0]
        for each in reviewed:
            overlap = overlaps(np.array([each.box]), records.boxes[rows])[0]
            if len(rows) and overlap.max() >= MIN_IOU:
                yield each.name, int(rows[overlap.argmax()])
            else:
                notes["lie on no box of the detector's" if found else "are in images that the records lack"] += 1


def still_name(path: str) -> str:
    """The file that stands for an image in a labelling tool. A frame or an image from memory has none of its own."""
    is_file = is_image(Path(path))
    return path if is_file else "frames/" + re.sub(r"[^\w.-]+", "_", "/".join(Path(path).parts[-2:])) + ".jpg"
