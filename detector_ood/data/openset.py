"""Open-set splits: no image that is trained or fitted on holds an unknown object."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath, write_whole
from detector_ood.core.names import name_key
from detector_ood.data.dataset import Dataset, Sample
from detector_ood.data.images import upright_size

# fmt: off
PROTOCOLS = {
    "voc-os": [
        "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog",
        "horse", "motorbike", "person",
    ],
    "coco-os": [
        "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
        "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
        "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
        "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
        "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
        "sandwich", "orange",
    ],
}
# fmt: on


def open_set_split(
    data: Dataset, known: Sequence[str], shares: Mapping[str, float], test: Dataset | None = None, seed: int = 0
) -> dict[str, Dataset]:
    """Deal the images that hold only `known` classes into the splits of `shares`.

    A given `test` set is kept whole, as in the paper. Otherwise the test set is every image that was not dealt.
    """
    declared = set(map(name_key, data.class_names))
    if absent := [name for name in known if name_key(name) not in declared]:
        raise OODError(f"The data has no class {listing(absent)}. Its classes: {listing(data.class_names, 100)}.")
    if min(shares.values()) < 0 or sum(shares.values()) > 1 + 1e-9:
        raise OODError(f"The shares {dict(shares)} must be positive and add up to at most 1.")
    keys = set(map(name_key, known))
    reserved = {sample.image_path for sample in test or ()}
    pool = [each for each in data if keys.issuperset(map(name_key, each.class_names))]
    pool = [each for each in pool if each.image_path not in reserved]
    random.Random(seed).shuffle(pool)

    splits, start, total = {}, 0, 0.0
    for name, share in shares.items():
        total += share
        stop = round(total * len(pool))
        splits[name] = replace(data, samples=pool[start:stop], class_names=list(known))
        start = stop
    dealt = {sample.image_path for sample in pool[:start]}
    test = test or replace(data, samples=[sample for sample in data if sample.image_path not in dealt])
    unknown = [name for name in test.class_names if name_key(name) not in keys]
    return {**splits, "test": replace(test, class_names=[*known, *unknown])}


def write_coco(dataset: Dataset, path: StrPath) -> None:
    """A COCO file that any framework can train on. It points at the images where they are."""
    ids = {name_key(name): number for number, name in enumerate(dataset.class_names, 1)}
    images, annotations = [], []
    for image_id, sample in enumerate(dataset, 1):
        width, height, _ = upright_size(sample.image_path)
        file_name = str(Path(sample.image_path).absolute())
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        annotations += [{**entry, "image_id": image_id} for entry in _coco_objects(sample, ids)]
    content = {
        "images": images,
        "annotations": [{"id": number, **entry} for number, entry in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(dataset.class_names, 1)],
    }
    write_whole(path, json.dumps(content))


def _coco_objects(sample: Sample, ids: Mapping[str, int]) -> list[dict[str, object]]:
    columns = sample.boxes.tolist(), sample.class_names, sample.ignored.tolist(), sample.crowd.tolist()
    return [
        {
            "category_id": ids[name_key(name)],
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "area": (x1 - x0) * (y1 - y0),
            "iscrowd": int(crowd),
            "ignore": int(ignored),
        }
        for (x0, y0, x1, y1), name, ignored, crowd in zip(*columns, strict=True)
    ]
