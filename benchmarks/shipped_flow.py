"""Refit the flow that ships for DETR, from `extract_records detr`: `python -m benchmarks.shipped_flow`."""

from benchmarks.places import RUNS
from detector_ood import Records, fit_ood
from detector_ood.api.scorer import SHIPPED
from detector_ood.core.recipe import load_recipe

train, val = (Records.load(RUNS / "detr" / split, load_recipe("default").views) for split in ("train", "val"))
fit_ood(train.join(val)).save(SHIPPED / "detr-resnet-50.safetensors")
