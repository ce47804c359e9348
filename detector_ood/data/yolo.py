"""YOLO label files, as Darknet, Ultralytics, labelImg, CVAT and Roboflow lay them out."""

import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import MIB, read_lines, read_text, read_yaml
from detector_ood.data.dataset import Annotation, DatasetBuilder
from detector_ood.data.images import files_below, images_among, is_image
from detector_ood.data.locate import ImageFinder, folded, relocate

MAX_LABEL_BYTES = 16 * MIB
_NOTHING = ("", "null", "~", "None")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


def parse_row(row: str, names: Sequence[str], keypoint_values: int = 0) -> tuple[str, tuple[float, ...]]:
    """The class name and relative xyxy box of `class cx cy w h`, or of a polygon `class x y x y x y ...`.

    A prediction's confidence may follow.
    """
    try:
        label, *values = map(float, row.split())
    except ValueError:
        raise ValueError(f"{row[:60]!r} is not a row of numbers, with points for decimals and spaces between") from None
    if not (label.is_integer() and 0 <= label < len(names)):
        raise ValueError(f"class {label:g} has no name; the names cover 0 to {len(names) - 1}")
    if not all(map(math.isfinite, values)):
        raise ValueError("a coordinate is not a finite number")
    flags = set(values[6::3])  # of keypoints, each `x y visibility`
    has_keypoints = len(values) % 3 == 1 and flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1)
    could_be_confidence = len(values) == 5 + keypoint_values or (len(values) % 2 and not (has_keypoints and flags))
    if could_be_confidence and len(values) not in (4 + keypoint_values, 1, 3) and 0 <= values[-1] <= 1:
        values.pop()
    if len(values) == 4 + keypoint_values or (has_keypoints and flags):
        x, y, width, height = values = values[:4]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise ValueError(f"{len(values) + 1} columns are neither `class cx cy w h` nor a polygon")
    if max(map(abs, values)) > 2:
        raise ValueError("the coordinates look like pixels; divide them by the image's width and height")
    return names[int(label)], box


def read_names(path: Path) -> list[str]:
    """One class a line. A line's number is its id, so a gap cannot be passed over."""
    names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if names == [""]:
        raise OODError(f"{path} is empty. List the classes in it, one a line.")
    if "" in names:
        raise OODError(f"{path}, line {names.index('') + 1} is empty, which leaves the class ids in doubt. Remove it.")
    return names


def is_names_file(path: Path) -> bool:
    return path.name.lower() in ("classes.txt", "labels.txt") or path.suffix.lower() in (".names", ".labels")


def _names_in(config: dict[str, Any], path: Path) -> list[str]:
    names, stated = config.get("names"), config.get("nc") or config.get("classes")
    count = int(float(stated)) if isinstance(stated, str) and re.fullmatch(r"\d{1,5}(\.0*)?", stated) else stated
    if names in (None, *_NOTHING) and isinstance(count, int):
        names = [f"class_{label}" for label in range(count)]  # as Ultralytics calls them
    if isinstance(names, str) and names and (file := relocate(names, [path.parent])):
        names = read_names(file)
    if isinstance(names, dict) and names and all(str(key).isdecimal() and len(key) < 6 for key in names):
        by_id = {int(key): name for key, name in names.items()}
        names = [by_id.get(label, "") for label in range(max(by_id) + 1)]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise OODError(f"{path}: `names` should list the classes, or name a file that does.")
    if isinstance(stated, str) and count != len(names):
        raise OODError(f"{path} counts {stated} classes but names {len(names)}: {listing(names)}. Make them agree.")
    return [name.strip() for name in names]


def read_config(path: Path) -> dict[str, Any]:
    """An Ultralytics `data.yaml` or a Darknet `obj.data`."""
    if path.suffix.lower() != ".data":
        return {str(key).lower(): value for key, value in read_yaml(path).items()}  # CVAT writes `Train`
    pairs = (line.partition("=") for line in read_lines(path) if not line.startswith("#"))
    return {key.strip(): value.strip() for key, _, value in pairs}


def splits_of(config: dict[str, Any]) -> list[str]:
    return [key for key in _SPLIT_KEYS if config.get(key) and config[key] not in _NOTHING]


def read_yolo_split(path: Path, config: dict[str, Any], split: str, builder: DatasetBuilder) -> None:
    names = _names_in(config, path)
    bases = _bases(path, config)
    images: list[Path] = []
    others = [each for other in splits_of(config) if other != split for each in _entries(config, other)]
    for written in _entries(config, split):
        entry = relocate(written, bases)
        # When `val/images` is gone, a folder `images` that serves another split is no stand-in for it.
        was_cut = entry and not entry.as_posix().endswith(written.replace("\\", "/").strip("./"))
        places = (relocate(other, bases) for other in others if other != written)
        if entry is None or (was_cut and any(place and place.is_relative_to(entry) for place in places)):
            raise OODError(f"{path}: the images of `{split}` were not found at {written[:200]!r}. Correct the path.")
        builder.notes[f"path that does not exist as written ({written[:200]!r}; read {str(entry)!r})"] += bool(was_cut)
        images += (
            files_below(entry) if entry.is_dir() else [entry] if is_image(entry) else _listed(entry, bases, builder)
        )
    shape = config.get("kpt_shape", ["0"])
    if not (isinstance(shape, list) and all(isinstance(size, str) and size.isdecimal() for size in shape)):
        raise OODError(f"{path}: `kpt_shape` should be two whole numbers.")
    read_yolo(images, names, builder, math.prod(map(int, shape)))


def _entries(config: dict[str, Any], split: str) -> list[str]:
    """A split is a folder or a list of images, or several of them."""
    entries = config[split] if isinstance(config[split], list) else [config[split]]
    return [entry if isinstance(entry, str) else "<not a path>" for entry in entries]


def _bases(path: Path, config: dict[str, Any]) -> list[Path]:
    """Where the splits' paths may start. Ultralytics takes `path` from the working folder, then from its own."""
    if not isinstance(written := config.get("path"), str) or written in _NOTHING:
        return [path.parent]
    entries = [each for split in splits_of(config) for each in _entries(config, split)]
    roots = (Path(os.path.abspath(start / os.path.expanduser(written))) for start in (Path(), *_datasets_folder()))
    own = [root for root in roots if any(os.path.exists(root / entry) for entry in entries)]
    return [*(own[:1] or filter(None, [relocate(written, [path.parent])])), path.parent]


def _datasets_folder() -> list[Path]:
    """`datasets_dir` of Ultralytics' settings, if it has any here."""
    usual = {"win32": "AppData/Roaming", "darwin": "Library/Application Support"}.get(sys.platform, ".config")
    chosen = os.environ.get("YOLO_CONFIG_DIR") or (usual == ".config" and os.environ.get("XDG_CONFIG_HOME"))
    with suppress(OODError, OSError, RuntimeError, msgspec.DecodeError, LookupError, TypeError):
        settings = Path(chosen or Path.home() / usual, "Ultralytics/settings.json").expanduser()
        return [Path(msgspec.json.decode(read_text(settings))["datasets_dir"])]
    return []


def _listed(path: Path, bases: Sequence[Path], builder: DatasetBuilder) -> list[Path]:
    finder, lines = ImageFinder(bases[0], [path.parent, *bases]), [each for each in read_lines(path) if each[0] != "#"]
    # Darknet and Ultralytics take a line from the working folder, unless it starts with `./`.
    found = [
        Path(line).absolute() if not line.startswith("./") and os.path.isfile(line) else finder.find(line, path)
        for line in lines
    ]
    builder.lack(path, [line for line, image in zip(lines, found, strict=True) if not image], len(lines), bases[0])
    return list(filter(None, found))


def _label_folders(folder: Path) -> list[Path]:
    """Where labels for the images of a folder may be: under `labels` in place of the last `images`, or beside them."""
    parts = folder.parts
    depths = [depth for depth, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    if not depths:
        return [folder, folder / "labels", folder.parent / "labels"]
    return [*(Path(*parts[: depths[-1]], name, *parts[depths[-1] + 1 :]) for name in ("labels", "Labels")), folder]


def _read_labels(path: Path, names: Sequence[str], keypoint_values: int) -> list[Annotation]:
    objects = []
    rows = [row.partition("#")[0].strip() for row in read_text(path, MAX_LABEL_BYTES).split("\n")]
    if not keypoint_values and any(rows) and all(re.fullmatch(r"(\S+\s+){6}[1-9]\d*", row) for row in rows if row):
        raise OODError(f"{path} has seven columns, the last of which looks like a track's id. Remove that column.")
    for number, row in enumerate(rows, 1):
        if row:
            try:
                name, box = parse_row(row, names, keypoint_values)
                if not name:
                    raise ValueError(f"class {row.split()[0]} has no name")
            except ValueError as error:
                raise OODError(f"{path}, line {number}: {error}.") from None
            objects.append(Annotation(f"line {number}", name, box))
    return objects


def read_yolo(files: Sequence[Path], names: Sequence[str], builder: DatasetBuilder, keypoint_values: int = 0) -> None:
    @cache
    def label_files(folder: Path) -> dict[str, Path]:
        found = (file for each in reversed(_label_folders(folder)) for file in each.glob("*.[tT][xX][tT]"))
        return {file.stem: file for file in found if not file.name.startswith(".") and not is_names_file(file)}

    @cache
    def stems(folder: Path) -> set[str]:
        return {file.stem for file in folder.iterdir() if is_image(file)}

    @cache
    def respelt(folder: Path) -> dict[str, Path]:
        """The label files that no image has the very name of."""
        return {folded(stem): file for stem, file in label_files(folder).items() if stem not in stems(folder)}

    images = images_among(files, builder.notes)
    labels = [label_files(each.parent).get(each.stem) or respelt(each.parent).get(folded(each.stem)) for each in images]
    if images and not any(labels):
        raise OODError(
            f"None of the {len(images):,} images in {images[0].parent} has a label file. Put each `NAME.txt` beside "
            "its image, or in a `labels` folder that mirrors `images`."
        )
    for image in (image for image, path in zip(images, labels, strict=True) if not path):
        others = (
            folder / f"{image.stem}{suffix}" for folder in _label_folders(image.parent) for suffix in (".xml", ".json")
        )
        if other := next(filter(Path.is_file, others), None):
            raise OODError(f"{other} labels an image in another format than the rest. Save all labels as YOLO files.")
    builder.declare(filter(None, names))
    for image, path in zip(images, labels, strict=True):
        builder.add(image, path or image, _read_labels(path, names, keypoint_values) if path else [], relative=True)
    builder.notes["images without a label file (read as holding no object)"] += labels.count(None)
    for folder in {image.parent for image in images}:
        present = set(map(folded, stems(folder)))
        strays = [file for stem, file in respelt(folder).items() if stem not in present]
        builder.notes["label files without an image (left out)"] += sum(
            file.stem.lower() not in _SPLIT_KEYS and not file.name.startswith("README") for file in strays
        )
