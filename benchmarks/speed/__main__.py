"""`python -m benchmarks.speed [NAME ...]`."""

import logging
import sys

import torch

from benchmarks.speed import detectors, head, scale

ALL = {
    each.__name__: each
    for each in (
        head.scoring, head.fitting, detectors.wrapped, detectors.extraction, detectors.second_network, detectors.memory,
        scale.startup, scale.evaluation, scale.large_fit, scale.large_annotations, scale.field, scale.tracks,
        detectors.video, detectors.graph,
    )
}  # fmt: skip

logging.disable(logging.WARNING)
torch.set_num_threads(1)
for name in sys.argv[1:] or ALL:
    print(f"\n{name}: {ALL[name].__doc__}", flush=True)
    for line in ALL[name]():
        print(f"  {line}", flush=True)
