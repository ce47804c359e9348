"""Telling which format a path holds, and choosing a split of it."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.spill import Spill
from detector_ood.data import coco, voc, yolo
from detector_ood.data.dataset import Dataset, DatasetBuilder
from detector_ood.data.foreign import refuse_foreign_labels
from detector_ood.data.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES, files_below, images_among, is_image
from detector_ood.data.locate import MissingImagesError
from detector_ood.data.splits import KINDS, canonical, split_folders, split_word
from detector_ood.data.video import VIDEO_SUFFIXES, is_video, read_video

log = logging.getLogger(__name__)

Reader = Callable[[DatasetBuilder], object]
WHOLE = ""  # the key of the reader for all images, where that is not simply every split in turn


def load_dataset(path: StrPath, split: str | None = None, *, skip_missing: bool = False) -> Dataset:
    """Read a COCO JSON file, a YOLO `data.yaml` or `obj.data`, or a folder in COCO, VOC or YOLO layout.

    A video, or a folder of images or videos alone, gives an unlabelled data set. Without `split`, all images are read.
    With `skip_missing`, listed images that are not there are counted and left out.
    """
    return open_dataset(path, split, (), skip_missing)


def open_dataset(data: StrPath, split: str | None, preferred: Sequence[str], skip_missing: bool = False) -> Dataset:
    """As `load_dataset`, but without `split` it takes the first of the `preferred` splits that the data has."""
    path = Path(os.path.abspath(os.path.expanduser(data)))
    if not path.exists():
        raise OODError(f"The data set {data} does not exist. Check the path.")
    readers = _folder_readers(path) if path.is_dir() else _file_readers(path)
    split = split or next((name for name in preferred if _named(name, readers)), None)
    if preferred and not split and len(readers.keys() - {WHOLE}) > 1 and not _unsplit(readers):
        split = preferred[0]  # which is refused: all images together would mix test images in
    builder = DatasetBuilder(skip_missing)
    for reader in _choose(readers, split, path):
        reader(builder)
    dataset = builder.build()
    if not dataset:
        notes = "".join(f" It has {count:,} {note}." for note, count in dataset.notes.items())
        raise OODError(f"{path} has no images" + (f" in split {split!r}." if split else ".") + notes)
    for note, count in dataset.notes.items():
        log.warning("%r: %s %s", path.name, f"{count:,}", note)
    return dataset


def _named(split: str, readers: dict[str, Reader]) -> list[str]:
    if split in readers:
        return [split]
    if split[-1].isdigit():
        return [name for name in readers if split_word(name) == split]
    plain = [name for name in readers if name and canonical(name) == canonical(split)]
    return plain or [name for name in readers if name and canonical(split_word(name)) == canonical(split)]


def _unsplit(readers: dict[str, Reader]) -> bool:
    return not any(canonical(split_word(name)) in KINDS for name in readers)


def _choose(readers: dict[str, Reader], split: str | None, path: Path) -> list[Reader]:
    splits = [name for name in readers if name != WHOLE]
    unsplit = _unsplit(readers)
    if split and len(names := _named(split, readers)) == 1:
        return [readers[names[0]]]
    if split and not (split == "train" and unsplit):
        raise OODError(f"{path} has no single split called {split!r}. Its splits: {listing(splits)}.")
    if WHOLE in readers:
        return [readers[WHOLE]]
    if unsplit and len(readers) > 1:
        # Several annotation files over one folder are alternatives. Only one that has its images can be meant.
        complete = []
        for name, reader in readers.items():
            with suppress(MissingImagesError):
                reader(DatasetBuilder())
                complete.append(name)
        if len(complete) != 1:
            raise OODError(f"{path} has several annotation files. Name one, or give its split: {listing(splits)}.")
        log.warning("%r: reading split %r, the only one whose images are all there", path.name, complete[0])
        return [readers[complete[0]]]
    return list(readers.values())


def _file_readers(path: Path) -> dict[str, Reader]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {coco.split_name(path): partial(coco.read_coco, path)}
    if suffix == ".xml":
        return {WHOLE: partial(voc.read_voc, _voc_root(path.parent), [path])}
    if suffix in (".yaml", ".yml", ".data"):
        config = yolo.read_config(path)
        if not (splits := yolo.splits_of(config)):
            raise OODError(f"{path} names no images. Add a `train`, `val` or `test` entry.")
        return {split: partial(yolo.read_yolo_split, path, config, split) for split in splits}
    if is_image(path) or is_video(path):
        return {WHOLE: partial(_read_unlabelled, [path])}
    raise OODError(f"{path} is not a data set. Give a COCO .json, a YOLO .yaml or .data, or a folder.")


def _voc_root(folder: Path) -> Path:
    return folder.parent if folder.name.lower() == "annotations" else folder


def _folder_readers(root: Path) -> dict[str, Reader]:
    files = files_below(root)

    def ending(*suffixes: str) -> list[Path]:
        return [file for file in files if file.name.lower().endswith(suffixes)]

    configs = [file for file in ending(".yaml", ".yml", ".data") if file.parent == root]
    configs = [file for file in configs if {"names", "nc"} & yolo.read_config(file).keys()]
    if configs := [file for file in configs if file.stem == "data"] or configs:
        if len(configs) > 1:
            raise OODError(f"{root} has several data files: {listing(file.name for file in configs)}. Name one.")
        return _file_readers(configs[0])
    if jsons := coco.with_boxes(ending(".json")):
        names = [coco.split_name(file) for file in jsons]
        if len(set(names)) < len(names):
            names = [file.parent.name for file in jsons]
        if len(set(names)) < len(names):
            raise OODError(f"{root} has several annotation files: {listing(jsons)}. Name one.")
        return {name: partial(coco.read_coco, file) for name, file in zip(names, jsons, strict=True)}
    images, photos = list(filter(is_image, files)), ending(*IMAGE_SUFFIXES, *UNREAD_SUFFIXES)
    if xmls := ending(".xml"):
        bare = {image.stem for image in images} - {file.stem for file in xmls}
        if rows := [file for file in ending(".txt") if file.stem in bare and "ImageSets" not in file.parts]:
            raise OODError(
                f"{root} mixes {len(xmls):,} Pascal VOC files with {len(rows):,} YOLO files for other images, such as "
                f"{rows[0].name!r}. Save all labels in one format."
            )
        root = _voc_root(root)
        readers = _by_split_folder(root, xmls, lambda folder, part: partial(voc.read_voc_folder, folder, part))
        lists = [file for file in files_below(root) if file.match("ImageSets/Main/*.txt")]
        for name in sorted({file.stem for file in lists if "_" not in file.stem}):  # `cat_train` is for classification
            readers[name] = partial(voc.read_voc_image_sets, xmls, [file for file in lists if file.stem == name])
        return readers

    if names_files := list(filter(yolo.is_names_file, files)):
        class_names = yolo.read_names(names_files[0])
        if any(yolo.read_names(file) != class_names for file in names_files):
            raise OODError(f"The class lists {listing(names_files)} differ. Open one split's folder at a time.")
        return _by_split_folder(root, photos, lambda _, part: partial(yolo.read_yolo, part, class_names))
    refuse_foreign_labels(root, files, images)
    return _by_split_folder(root, photos + ending(*VIDEO_SUFFIXES), lambda _, part: partial(_read_unlabelled, part))


def _by_split_folder(root: Path, files: list[Path], reader: Callable[[Path, list[Path]], Reader]) -> dict[str, Reader]:
    """A reader for all files, and one for each `train`, `val` or `test` folder among them."""
    splits = split_folders(root, files)
    readers = {name: reader(root / name if (root / name).is_dir() else root, part) for name, part in splits.items()}
    return {WHOLE: reader(root, files), **readers}


def _read_unlabelled(photos: Sequence[Path], builder: DatasetBuilder) -> None:
    builder.labelled = False
    for image in images_among(photos, builder.notes):
        builder.add(image, image)
    spill = Spill()
    for video in filter(is_video, photos):
        read_video(video, builder, spill)
