"""Refit the head that ships for DETR: `python -m benchmarks.shipped_head COCO_JSON`."""

import sys

from benchmarks.detectors.detr import quick_detr
from benchmarks.places import RUNS
from detector_ood import fit_ood, load_dataset
from detector_ood.api.extraction import Extraction, Wanted
from detector_ood.api.scorer import SHIPPED
from detector_ood.core.recipe import load_recipe

IMAGES = 1536


def main(coco_json: str) -> None:
    wanted = Wanted(views=load_recipe("default").views, altered_images=171)
    Extraction.plan(quick_detr(), load_dataset(coco_json)[:IMAGES], None, wanted).run(RUNS / "detr-coco")
    fit_ood(RUNS / "detr-coco").save(SHIPPED / "detr-resnet-50.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
