"""Data that is already in memory: images, a `Dataset` or `DataLoader` of torch, or a data set of supervision."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from detector_ood.core.errors import OODError
from detector_ood.core.spill import Spill
from detector_ood.data.dataset import Annotation, Dataset, DatasetBuilder
from detector_ood.data.held import Held
from detector_ood.data.images import AS_STORED, in_mode
from detector_ood.data.video import is_video, read_video

_MAX_CHANNELS = 4  # of an array or tensor whose layout is told by its shape
_SOURCE = Path("the data")


def from_memory(data: Any, class_names: Sequence[str] = (), arrays_are_bgr: bool = False) -> Dataset:
    """`class_names` name the targets' labels. Arrays are in the colour order that the detector takes them in."""
    builder, spill, have_targets = DatasetBuilder(), Spill(), set()
    if is_supervision := hasattr(data, "annotations") and hasattr(data, "image_paths"):
        builder.declare(data.classes)
        class_names, arrays_are_bgr = data.classes, True
    items = _of_supervision(data) if is_supervision else _items(data, is_whole=True)
    for number, (image, target) in enumerate(items):
        have_targets.add(target is not None)
        objects = [] if target is None else _annotations(target, class_names, number)
        if isinstance(image, str | os.PathLike) and is_video(Path(image)):
            read_video(Path(image).absolute(), builder, spill)
        elif isinstance(image, str | os.PathLike):
            if os.path.isdir(image):
                raise OODError(
                    f"{image} is a folder, and a list holds images. Give one folder, or a list of its files."
                )
            builder.add(Path(image).absolute(), _SOURCE, objects)
        else:
            builder.add(Path(f"image {number}"), _SOURCE, objects, held=Held.of(_pixels(image, arrays_are_bgr), spill))
    if len(have_targets) != 1:
        raise OODError("Only some of the images have targets." if have_targets else "The data has no images.")
    builder.labelled = have_targets.pop()
    return builder.build()


def _of_supervision(data: Any) -> Iterator[tuple[Any, Any]]:
    for index, path in enumerate(data.image_paths):
        found = data.annotations[path]
        image = path if os.path.isfile(path) else data[index][1]
        yield image, {"boxes": found.xyxy, "labels": found.class_id if len(found) else []}


def _is_image(item: Any) -> bool:
    is_array = isinstance(item, Tensor | np.ndarray)
    return item.ndim in (2, 3) if is_array else isinstance(item, Image.Image | str | os.PathLike)


def _form(item: Any) -> tuple[bool, bool, int]:
    return isinstance(item, Image.Image), isinstance(item, Tensor), getattr(item, "ndim", 0)


def _is_no_target(item: Any) -> bool:
    """An index or a class, alone or for a batch, as `ImageFolder` gives."""
    return item is None or isinstance(item, int | np.integer) or getattr(item, "ndim", 2) < 2


def _items(item: Any, is_whole: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each image with its target or None, however they were batched."""
    first, second = item if isinstance(item, tuple | list) and len(item) == 2 else ((), ...)
    if _is_image(item):
        yield item, None
    elif isinstance(second, Mapping) and _is_image(first):
        yield first, second
    elif isinstance(second, Mapping):  # torch's default collation stacks each entry
        stacked = {key: second[key] for key in ("boxes", "labels", "iscrowd") if key in second}
        yield from ((image, {key: each[row] for key, each in stacked.items()}) for row, image in enumerate(first))
    elif isinstance(second, tuple | list) and all(isinstance(each, Mapping) for each in second):
        if _is_image(first):
            raise OODError("The targets are lists of COCO annotations. Give the path of the annotation file.")
        yield from zip(first, second, strict=True)
    elif _is_no_target(second):
        yield from _items(first)
    elif second is not ... and not is_whole and _form(first) != _form(second):
        raise OODError(
            f"An image comes with a {type(second).__name__}. Give its target as a dictionary with `boxes` and `labels`."
        )
    elif isinstance(item, torch.utils.data.Dataset) and not isinstance(item, Iterable):
        for index in range(len(item)):  # type: ignore[arg-type]
            yield from _items(item[index])
    elif isinstance(item, Iterable) and not isinstance(item, Mapping | bytes) and getattr(item, "ndim", 4) == 4:
        for each in item:
            yield from _items(each)
    else:
        raise OODError(
            f"The data holds a {type(item).__name__} that is no image. Give a path, or images, or pairs of an image "
            "and a target with `boxes` and `labels`."
        )


def _pixels(image: Any, arrays_are_bgr: bool) -> np.ndarray:
    """(H, W, C), with red first."""
    if isinstance(image, Image.Image):
        return np.atleast_3d(np.asarray(in_mode(ImageOps.exif_transpose(image), AS_STORED)))
    is_tensor = isinstance(image, Tensor)
    pixels = (image.float() if image.is_floating_point() else image).numpy(force=True) if is_tensor else image
    if pixels.ndim == 3:
        few_first, few_last = (side <= _MAX_CHANNELS for side in pixels.shape[::2])
        if few_first if few_first != few_last else is_tensor:
            pixels = pixels.transpose(1, 2, 0)
    pixels = np.atleast_3d(pixels)
    if not pixels.size or pixels.dtype.kind not in "uif":
        raise OODError(f"An array of {pixels.dtype} with the shape {tuple(image.shape)} is no image.")
    if arrays_are_bgr and not is_tensor and pixels.shape[2] in (3, 4):
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return pixels


def _annotations(target: Mapping[str, Any], class_names: Sequence[str], number: int) -> list[Annotation]:
    if not {"boxes", "labels"} <= target.keys():
        raise OODError(
            f"The target of image {number} needs `boxes` and `labels`. For other kinds, give the data's path."
        )
    if any(isinstance(label, str) for label in target["labels"]):
        raise OODError(f"The `labels` of image {number} are names. Give the detector's own numbers.")
    boxes, labels = target["boxes"], torch.as_tensor(target["labels"]).reshape(-1).long().tolist()
    if hasattr(boxes, "canvas_size"):  # torchvision's `BoundingBoxes`, which know their format
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        boxes = convert_bounding_box_format(boxes, new_format=type(boxes.format).XYXY)
    corners = torch.as_tensor(boxes).flatten().tolist()
    crowds = torch.as_tensor(target.get("iscrowd", [0] * len(labels))).reshape(-1).bool().tolist()
    if not len(corners) == 4 * len(labels) == 4 * len(crowds):
        raise OODError(f"The target of image {number} needs four numbers, xyxy in pixels, for each of its labels.")
    if corners and 0 < max(corners) <= 1:
        raise OODError(f"The boxes of image {number} look like shares of its size. Give them as xyxy in pixels.")
    names = [class_names[label] if 0 <= label < len(class_names) else f"label {label}" for label in labels]
    return [
        Annotation(f"image {number}, box {row}", name, corners[4 * row : 4 * row + 4], crowd=crowds[row])
        for row, name in enumerate(names)
    ]
