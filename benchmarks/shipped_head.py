"""Refit the head that ships for DETR: `python -m benchmarks.shipped_head COCO_JSON`."""

import sys
from typing import Any

import torch

from benchmarks.detectors.training import in_bfloat16
from benchmarks.places import RUNS
from benchmarks.suite import DETR
from detector_ood import fit_ood
from detector_ood.api.extraction import Extraction, Wanted
from detector_ood.api.scorer import SHIPPED
from detector_ood.capture.hub import from_hub
from detector_ood.core.recipe import load_recipe


def quick_detr() -> Any:
    """The backbone alone runs in bfloat16, which more than halves the hour that this takes on one core."""
    detr = from_hub("AutoModelForObjectDetection", DETR)
    in_bfloat16(detr.model.backbone.to(memory_format=torch.channels_last))
    return detr


def main(coco_json: str) -> None:
    wanted = Wanted(views=load_recipe("default").views)
    store = Extraction.plan(quick_detr(), coco_json, None, wanted).run(RUNS / "detr-coco")
    fit_ood(store.folder).save(SHIPPED / "detr-resnet-50.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
