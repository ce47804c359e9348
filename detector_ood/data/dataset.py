"""What a data set is once read, and the checks that every format's boxes go through."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from detector_ood.core.errors import OODError, listing
from detector_ood.data.images import upright_size


@dataclass(frozen=True)
class Sample:
    """One image and its objects."""

    image_path: Path
    boxes: np.ndarray  # (N, 4) xyxy, in pixels of the upright image
    class_names: list[str]
    ignored: np.ndarray  # (N,) `difficult` and crowd boxes, which count neither for nor against a detection
    crowd: np.ndarray  # (N,) the ignored boxes that cover many objects


@dataclass(frozen=True)
class Dataset(Sequence[Sample]):
    """Samples, the classes that their files declare, and a count of everything that reading mended or left out."""

    samples: list[Sample] = field(repr=False)
    class_names: list[str]
    labelled: bool = True
    notes: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Sample | Dataset":
        return replace(self, samples=self.samples[index]) if isinstance(index, slice) else self.samples[index]

    def renamed(self, names: Mapping[str, str]) -> "Dataset":
        """The same data with some classes called as the detector calls them. Several may get one name."""
        if absent := names.keys() - self.class_names:
            raise OODError(
                f"The data has no class {listing(absent)} to rename. It has {listing(self.class_names, 100)}."
            )
        samples = [replace(each, class_names=[names.get(name, name) for name in each.class_names]) for each in self]
        return replace(
            self, samples=samples, class_names=list(dict.fromkeys(names.get(n, n) for n in self.class_names))
        )


class Annotation(NamedTuple):
    where: str  # the line or id, for messages
    name: str
    box: Sequence[float]  # xyxy
    difficult: bool = False
    crowd: bool = False


def name_key(name: str) -> str:
    """What two spellings of one class share: `Traffic_Light` is `traffic light`."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


class DatasetBuilder:
    """Collects the images that a reader finds."""

    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self.labelled = True
        self._class_names: dict[str, None] = {}
        self._samples: dict[Path, Sample] = {}

    def declare(self, class_names: Iterable[str]) -> None:
        self._class_names.update(dict.fromkeys(class_names))

    def add(
        self,
        image: Path,
        source: Path,
        annotations: Sequence[Annotation] = (),
        *,
        stated_size: tuple[float, float] = (0, 0),
        relative: bool = False,
    ) -> None:
        """Add an image whose boxes `source` gives in pixels, or as shares of its size if `relative`."""
        width, height, orientation = upright_size(image)
        size = np.array([width, height] * 2, dtype=np.float64)
        boxes = np.array([each.box for each in annotations], dtype=np.float64).reshape(-1, 4)

        def refuse(faulty: Any, cause: str) -> None:
            if faulty.any():
                raise OODError(f"{source}, {annotations[int(faulty.argmax())].where}: {cause}.")

        refuse(~np.isfinite(boxes).all(1), "a coordinate is not a finite number")
        refuse((boxes[:, 2:] < boxes[:, :2]).any(1), "the box has a negative width or height")
        if relative:
            boxes *= size
        elif len(boxes) and all(stated_size) and stated_size != (width, height):
            if stated_size != (height, width) or orientation not in (5, 6, 7, 8):
                raise OODError(
                    f"{source} gives {image.name} a size of {stated_size[0]:g}x{stated_size[1]:g}, but the image "
                    f"is {width}x{height}. Use the image that was labelled, or correct the size and the boxes."
                )
            boxes = _turned_upright(boxes, orientation, width, height)
            self.notes["images labelled before EXIF rotation (boxes turned upright)"] += 1

        clipped = boxes.clip(0, size)
        kept = (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
        self.notes["boxes without area inside their image (left out)"] += int((~kept).sum())
        self.notes["boxes past the image's edge (clipped)"] += int((kept & (abs(clipped - boxes) > 0.5).any(1)).sum())
        objects = [each for each, keep in zip(annotations, kept, strict=True) if keep]
        sample = Sample(
            image,
            clipped[kept].astype(np.float32),
            [each.name for each in objects],
            np.array([each.difficult or each.crowd for each in objects], dtype=bool),
            np.array([each.crowd for each in objects], dtype=bool),
        )
        self.declare(sample.class_names)
        earlier = self._samples.setdefault(image, sample)
        if earlier is not sample:
            if earlier.class_names != sample.class_names or not np.array_equal(earlier.boxes, sample.boxes):
                raise OODError(f"{source} labels {image} a second time, with other boxes. Keep one set of labels.")
            self.notes["images listed twice (read once)"] += 1

    def build(self) -> Dataset:
        return Dataset(list(self._samples.values()), list(self._class_names), self.labelled, +self.notes)


def _turned_upright(boxes: np.ndarray, orientation: int, width: int, height: int) -> np.ndarray:
    x0, y0, x1, y1 = boxes[:, [1, 0, 3, 2]].T
    if orientation in (6, 7):
        x0, x1 = width - x1, width - x0
    if orientation in (7, 8):
        y0, y1 = height - y1, height - y0
    return np.stack([x0, y0, x1, y1], axis=1)
