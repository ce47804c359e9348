"""Make the records that the accuracy benchmarks read: `python -m benchmarks.extract_records NAME [COCO_JSON]`."""

import sys
from importlib import import_module
from typing import Any

import torch

from benchmarks.places import AQUARIUM, RUNS, SHARED
from detector_ood import extract, load_dataset
from detector_ood.capture.hub import from_hub
from detector_ood.cli.detectors import load_detector
from detector_ood.core.views import VIEWS
from detector_ood.data import Dataset


def keep(name: str, detector: Any, splits: dict[str, Dataset], class_names: list[str] | None = None) -> None:
    for split, data in splits.items():
        print(name, split, extract(detector, data, RUNS / name / split, class_names=class_names, views=VIEWS))


def main(name: str, coco_json: str = "") -> None:
    aquarium = {split: load_dataset(AQUARIUM, split) for split in ("train", "val", "test")}
    if name == "aquarium":
        detector, class_names = load_detector(f"{SHARED}/detectors/aquarium_frcnn.py:build")
        keep(name, detector, aquarium, class_names)
    elif name == "voc":  # the detector learnt from `train`, so the flow is fitted on `val`
        module = import_module("benchmarks.detectors.voc_frcnn")
        files = {"train": "instances_val.json", "test": "instances_test.json"}
        keep(
            name,
            module.build(),
            {key: load_dataset(RUNS / "voc-os" / file) for key, file in files.items()},
            module.CLASSES,
        )
    elif name == "detr":
        coco, photos = load_dataset(coco_json), load_dataset(AQUARIUM.with_name("data.yaml"))
        photos = photos.renamed({"penguin": "bird", "puffin": "bird"})
        splits = {"test": photos, "train": coco[:2400], "val": coco[2400:]}
        detr = from_hub("AutoModelForObjectDetection", "facebook/detr-resnet-50")
        # The backbone alone runs in bfloat16, which more than halves the hour that this takes on one core.
        import_module("benchmarks.detectors.training").in_bfloat16(
            detr.model.backbone.to(memory_format=torch.channels_last)
        )
        keep(name, detr, splits)
    else:
        keep(name, import_module(f"benchmarks.detectors.aquarium_{name}").build(), aquarium)


if __name__ == "__main__":
    main(*sys.argv[1:])
