"""COCO JSON files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB, read_text
from detector_ood.data.dataset import Annotation, DatasetBuilder, turned
from detector_ood.data.locate import ImageFinder
from detector_ood.data.splits import KINDS, canonical, split_word

MAX_JSON_BYTES = 2048 * MIB


class _Entry(msgspec.Struct, gc=False):
    id: int | float | str


class _Image(_Entry):
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has only this
    width: float | None = None
    height: float | None = None

    @property
    def written(self) -> str:
        return self.file_name or "/".join((self.coco_url or "").split("/")[-2:])


class _Category(_Entry):
    name: str | int | float


class _Object(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")  # decoded only where there is no box
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    id: int | float | str | None = None
    attributes: Any = None  # CVAT's


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


_E = TypeVar("_E", bound=_Entry)


def _key(identifier: float | str) -> str:
    """One spelling for the id `1`, `1.0` and `"1"`."""
    return str(identifier).strip().removesuffix(".0")


def _by_id(entries: Iterable[_E], kind: str, path: Path) -> dict[str, _E]:
    found: dict[str, _E] = {}
    for entry in entries:
        if found.setdefault(_key(entry.id), entry) != entry:
            raise OODError(f"{path}: two {kind} have the id {entry.id!r}. Give each its own.")
    return found


def _corners(item: _Object) -> Sequence[float]:
    if item.bbox:
        if len(item.bbox) != 4:
            raise ValueError(f"`bbox` has {len(item.bbox)} numbers, not x, y, width and height")
        x, y, width, height = item.bbox
        rotation = item.attributes.get("rotation") if isinstance(item.attributes, dict) else 0
        return turned((x, y, x + width, y + height), float(str(rotation or 0)))
    try:
        polygons = msgspec.json.decode(item.segmentation, type=list[list[float]])
        xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
        return min(xs), min(ys), max(xs), max(ys)
    except (ValueError, msgspec.DecodeError):
        raise ValueError("it has neither a `bbox` nor a polygon") from None


def _opens_like_coco(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4 * MIB).replace(b"\0", b"")
    return b'"images"' in start or b'"annotations"' in start


def with_boxes(jsons: Iterable[Path]) -> list[Path]:
    """The COCO files to read. Exports hold other JSON too, and COCO itself repeats its people's boxes."""
    found = [
        file for file in jsons if not file.name.startswith(("captions_", "image_info_")) and _opens_like_coco(file)
    ]
    return [file for file in found if not file.name.startswith("person_keypoints_")] or found


def split_name(path: Path) -> str:
    """`val2017` for `instances_val2017.json`; `valid` for `valid/labels.json` and Roboflow's files."""
    own = path.stem.removeprefix("instances_")
    by_folder = canonical(path.parent.name) in KINDS and canonical(split_word(own)) not in KINDS and own == path.stem
    return path.parent.name if by_folder or path.name.startswith("_annotations") else own


def coco_objects(path: Path) -> tuple[list[str], list[tuple[str, tuple[float, float], list[Annotation]]]]:
    """The class names, and each image's written path, stated size and objects."""
    try:
        content = msgspec.json.decode(read_text(path, MAX_JSON_BYTES), type=_File, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise OODError(f"{path} is not a whole COCO annotation file: {error}") from error
    images = _by_id(content.images, "images", path)
    if nameless := [image.id for image in images.values() if not image.written]:
        raise OODError(f"{path}: image id {nameless[0]!r} has no `file_name`.")
    names = {key: str(each.name).strip() for key, each in _by_id(content.categories, "categories", path).items()}

    objects = defaultdict(list)
    for position, item in enumerate(content.annotations, 1):
        where = f"annotation number {position}" if item.id is None else f"annotation id {item.id!r}"
        image, category = _key(item.image_id), _key(item.category_id)
        try:
            if image not in images:
                raise ValueError(f"image id {item.image_id!r} is not listed under `images`")
            if category not in names:
                raise ValueError(f"category id {item.category_id!r} is not listed under `categories`")
            box = _corners(item)
        except ValueError as error:
            raise OODError(f"{path}, {where}: {error}.") from None
        objects[image].append(Annotation(where, names[category], box, bool(item.ignore), bool(item.iscrowd)))
    if 0 < max((max(each.box) for own in objects.values() for each in own), default=0) <= 1:
        raise OODError(f"{path}: the boxes look like shares of the image's size. COCO has them in pixels.")
    listed = [(each.written, (each.width or 0, each.height or 0), objects[key]) for key, each in images.items()]
    return list(names.values()), listed


def read_coco(path: Path, builder: DatasetBuilder) -> None:
    names, images = coco_objects(path)
    builder.declare(names)
    root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    splits = dict.fromkeys([split_name(path), split_word(split_name(path))])
    # Where the split has a folder of its own, a namesake in another split's is not its image.
    own = [folder for split in splits for folder in (root / split, root / "images" / split) if folder.is_dir()]
    finder = ImageFinder([*own, root][0], [*own, path.parent, root / "images", root])
    files = [finder.find(written, path) for written, _, _ in images]
    builder.lack(path, [image[0] for image, file in zip(images, files, strict=True) if not file], len(images), root)
    for (_, size, objects), file in zip(images, files, strict=True):
        if file:
            builder.add(file, path, objects, stated_size=size)
