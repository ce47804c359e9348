"""Two more members for the VOC ensemble, and their records: `python -m benchmarks.detectors.voc_ensemble`.

Each starts from the trained detector with a new box head, so they differ less than detectors trained apart would.
"""

import torch

from benchmarks.detectors.voc_frcnn import CLASSES, build, fit, untrained
from benchmarks.places import RUNS
from detector_ood import extract, load_dataset

for seed in (1, 2):
    torch.manual_seed(seed)
    detector, weights = build(), RUNS / f"voc_member{seed}.safetensors"
    detector.roi_heads = untrained().roi_heads
    fit(detector, load_dataset(RUNS / "voc-os", "train"), weights, steps=350, seed=seed)
    extract(
        build(weights), RUNS / "voc-os", RUNS / f"voc/member{seed}", split="test", class_names=CLASSES, views=["logits"]
    )
