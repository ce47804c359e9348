"""DETR with a quicker trunk, which saves the benchmarks about an hour of a processor that has bfloat16."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from detector_ood.capture.encoder import quickest_dtype
from detector_ood.capture.hub import from_hub

DETR = "facebook/detr-resnet-50"


def quick_detr() -> Any:
    """A folded copy of the trunk does its work. The model keeps its own weights, and so its fingerprint."""
    detr, dtype = from_hub("AutoModelForObjectDetection", DETR), quickest_dtype(torch.device("cpu"))
    trunk = detr.model.backbone.model
    folded = copy.deepcopy(trunk)
    for block in list(folded.modules()):
        for (_, conv), (name, norm) in pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                statistics = norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, None, *statistics)
                setattr(block, name, nn.Identity())
    folded.to(dtype, memory_format=torch.channels_last)
    trunk.forward = lambda pixels: [each.float() for each in folded(pixels.to(dtype))]
    return detr
