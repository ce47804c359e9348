"""The accuracy benchmarks: a detector, photos to fit on, and test photos with unknown objects."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from benchmarks.detectors.detr import DETR, quick_detr
from benchmarks.places import AQUARIUM, RUNS, SHARED
from detector_ood import load_dataset
from detector_ood.capture.hub import from_hub
from detector_ood.cli.detectors import load_detector
from detector_ood.data import Dataset

Detector = tuple[Any, Any]  # with its class names, where it carries none


class Benchmark(NamedTuple):
    detector: Callable[[], Detector]
    data: Callable[[str], Dataset]  # by split: train, test


@cache
def detr() -> Detector:
    from detector_ood_adapters.transformers import TransformersAdapter

    processor = from_hub("AutoImageProcessor", DETR)
    processor.size = {"shortest_edge": 480, "longest_edge": 640}
    return TransformersAdapter(quick_detr(), processor), None


@cache
def from_file(name: str) -> Detector:
    return load_detector(f"{SHARED}/detectors/{name}.py:build", "cpu")


def voc_detector() -> Detector:
    from benchmarks.detectors import voc_frcnn

    return voc_frcnn.build(), voc_frcnn.CLASSES


def shared_data(name: str, split: str) -> Dataset:
    return load_dataset(SHARED / f"data/{name}/instances_{split}.json")


def voc_data(split: str) -> Dataset:
    """The detector learnt from `train`, so the head is fitted on `val`."""
    return load_dataset(RUNS / f"voc-os/instances_{'val' if split == 'train' else split}.json")


COCO_DETECTORS = {"yolo": partial(from_file, "coco_yolov5n"), "detr": lambda: detr()}
PAIRS = {
    f"{kind}-{data}": Benchmark(detector, partial(shared_data, data))
    for data in ("wildlife", "home")
    for kind, detector in COCO_DETECTORS.items()
}
BENCHMARKS = PAIRS | {
    "aquarium": Benchmark(partial(from_file, "aquarium_frcnn"), partial(load_dataset, AQUARIUM)),
    "voc": Benchmark(voc_detector, voc_data),
}
