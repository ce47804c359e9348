"""What a data set is once read, and the checks that every format's boxes go through."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from PIL.Image import Image

from detector_ood.core.errors import OODError, listing
from detector_ood.data.held import Held
from detector_ood.data.images import checked_image_id, read_image, upright_size
from detector_ood.data.locate import MissingImagesError


@dataclass(frozen=True)
class Sample:
    """One image and its objects."""

    image_path: Path  # for an image that is no file, only a name
    boxes: np.ndarray  # (N, 4) xyxy, in pixels of the upright image
    class_names: list[str]
    ignored: np.ndarray  # (N,) `difficult` and crowd boxes, which count neither for nor against a detection
    crowd: np.ndarray  # (N,) the ignored boxes that cover many objects
    held: Held | None = None  # the image, if it is no file

    def picture(self, mode: str = "RGB") -> Image:
        return self.held.picture(mode) if self.held else read_image(self.image_path, mode)

    def checked_id(self) -> int:
        """A hash of the image, which is sure to be readable."""
        return self.held.id if self.held else checked_image_id(self.image_path)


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


def turned(box: Sequence[float], degrees: float) -> Sequence[float]:
    """The upright box around a rectangle that is turned about its centre, which is how CVAT stores one."""
    if not (degrees and math.isfinite(degrees)):
        return box
    cos, sin = (abs(each(math.radians(degrees))) for each in (math.cos, math.sin))
    x, y, width, height = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


class _Entry(NamedTuple):
    image: Path
    source: Path
    annotations: Sequence[Annotation]
    boxes: np.ndarray
    size: tuple[int, int]  # upright
    orientation: int  # EXIF's; 1 once the boxes are known to be upright
    held: Held | None


class DatasetBuilder:
    """Collects the images that a reader finds."""

    def __init__(self, skip_missing: bool = False) -> None:
        self.notes: Counter[str] = Counter()
        self.labelled = True
        self._skip_missing = skip_missing
        self._class_names: dict[str, None] = {}
        self._samples: list[Sample | _Entry] = []  # an entry waits to learn which way up it was labelled
        self._labelled_unrotated: set[bool] = set()  # what the images whose stated size tells have shown

    def declare(self, class_names: Iterable[str]) -> None:
        self._class_names.update(dict.fromkeys(class_names))

    def lack(self, source: Path, missing: Sequence[str], total: int, root: Path) -> None:
        """Of the images that `source` lists, some are not there."""
        if missing and not self._skip_missing:
            raise MissingImagesError(source, missing, total, root)
        self.notes["listed images that are missing (left out)"] += len(missing)

    def add(
        self,
        image: Path,
        source: Path,
        annotations: Sequence[Annotation] = (),
        *,
        stated_size: tuple[float, float] = (0, 0),
        relative: bool = False,
        held: Held | None = None,
    ) -> None:
        """Add an image whose boxes `source` gives in pixels, or as shares of its size if `relative`."""
        width, height, orientation = (*held.size, 1) if held else upright_size(image)
        boxes = np.array([each.box for each in annotations], dtype=np.float64).reshape(-1, 4)

        def refuse(faulty: Any, cause: str) -> None:
            if faulty.any():
                raise OODError(f"{source}, {annotations[int(faulty.argmax())].where}: {cause}.")

        refuse(~np.isfinite(boxes).all(1), "a coordinate is not a finite number")
        refuse((boxes[:, 2:] < boxes[:, :2]).any(1), "the box has a negative width or height")
        is_stated, is_sideways = min(stated_size) > 0, orientation in (5, 6, 7, 8) and width != height
        if relative:
            boxes, orientation = boxes * ([width, height] * 2), 1
        elif is_sideways and stated_size in ((width, height), (height, width)):
            self._labelled_unrotated.add(unrotated := stated_size == (height, width))
            boxes, orientation = self._turned_upright(boxes, orientation, width, height) if unrotated else boxes, 1
        elif len(boxes) and is_stated and stated_size != (width, height):
            raise OODError(
                f"{source} gives {image.name} a size of {stated_size[0]:g}x{stated_size[1]:g}, but the image "
                f"is {width}x{height}. Use the image that was labelled, or correct the size and the boxes."
            )
        entry = _Entry(image, source, annotations, boxes, (width, height), orientation, held)
        self._samples.append(entry if len(boxes) and orientation in range(2, 9) else self._sample(entry))

    def _turned_upright(self, boxes: np.ndarray, orientation: int, width: int, height: int) -> np.ndarray:
        self.notes["images labelled before EXIF rotation (boxes turned upright)"] += bool(len(boxes))
        x0, y0, x1, y1 = (boxes[:, [1, 0, 3, 2]] if orientation >= 5 else boxes).T
        if orientation in (2, 3, 6, 7):
            x0, x1 = width - x1, width - x0
        if orientation in (3, 4, 7, 8):
            y0, y1 = height - y1, height - y0
        return np.stack([x0, y0, x1, y1], axis=1)

    def _settled(self, entry: _Entry) -> Sample:
        """Its size does not show whether it was labelled before EXIF rotation, so it follows the other images."""
        if len(self._labelled_unrotated) > 1:
            raise OODError(
                f"{entry.source}: some images were labelled before their EXIF rotation and some after it, so the "
                f"boxes of {entry.image.name} could lie either way. Rotate that image's pixels, and drop its EXIF."
            )
        if any(self._labelled_unrotated):
            entry = entry._replace(boxes=self._turned_upright(entry.boxes, entry.orientation, *entry.size))
        return self._sample(entry)

    def _sample(self, entry: _Entry) -> Sample:
        clipped = entry.boxes.clip(0, entry.size * 2)
        kept = (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
        were_clipped = kept & (abs(clipped - entry.boxes) > 0.5).any(1)
        self.notes["boxes without area inside their image (left out)"] += int((~kept).sum())
        self.notes["boxes past the image's edge (clipped)"] += int(were_clipped.sum())
        objects = [each for each, keep in zip(entry.annotations, kept, strict=True) if keep]
        self.declare(each.name for each in objects)
        return Sample(
            entry.image,
            clipped[kept].astype(np.float32),
            [each.name for each in objects],
            np.array([each.difficult or each.crowd for each in objects], dtype=bool),
            np.array([each.crowd for each in objects], dtype=bool),
            entry.held,
        )

    def build(self) -> Dataset:
        samples: dict[Path, Sample] = {}
        for each in self._samples:
            sample = self._settled(each) if isinstance(each, _Entry) else each
            if (earlier := samples.setdefault(sample.image_path, sample)) is not sample:
                if earlier.class_names != sample.class_names or not np.array_equal(earlier.boxes, sample.boxes):
                    raise OODError(f"{sample.image_path} is labelled a second time, with other boxes. Keep one set.")
                self.notes["images listed twice (read once)"] += 1
        return Dataset(list(samples.values()), list(self._class_names), self.labelled, +self.notes)
