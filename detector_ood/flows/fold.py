"""A fitted flow's score in the fewest operations, derived from its layers."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from normflows import flows
from torch import Tensor, nn
from torch.nn.functional import linear

from detector_ood.flows.bases import Resampled
from detector_ood.flows.blocks import MAX_LOG_SCALE
from detector_ood.flows.flow import Flow

Function = Callable[[Tensor], Tensor]
Weights = list[tuple[Tensor, Tensor]]


def _merged(layers: list[Any], size: int) -> tuple[tuple[Tensor, Tensor], float]:
    """A run of affine layers as one weight and bias, read off from where it sends the origin and the axes."""
    points, log_det = torch.cat([torch.zeros(1, size), torch.eye(size)]).double(), 0.0
    for layer in layers:
        points, step = copy.deepcopy(layer).double().inverse(points)
        log_det += step.mean().item()
    return ((points[1:] - points[0]).T.float().contiguous(), points[0].float()), log_det


def _weights(net: nn.Sequential) -> Weights:
    return [(layer.weight, layer.bias) for layer in net if isinstance(layer, nn.Linear)]


def _mlp(x: Tensor, weights: Weights) -> Tensor:
    for weight, bias in weights[:-1]:
        x = linear(x, weight, bias).relu()
    return linear(x, *weights[-1])


def _folded_base(flow: Flow) -> Function:
    """`log sum_y p(z|y)`."""
    base = flow.base
    if not isinstance(base, Resampled):
        squares, slopes, constant = base.quadratic_form()
        return lambda z: (linear(z * z, squares) + linear(z, slopes, constant)).logsumexp(1)
    *hidden, (weight, bias) = _weights(base.acceptance)
    log_gain, log_alpha = base.log_weights(base.z)
    negated, gain = [*hidden, (-weight, -bias)], log_gain.exp()[None]
    floor = log_alpha.exp().sum()[None].clamp(min=1e-37)
    constant_term = -0.5 * flow.size * math.log(2 * math.pi)

    def log_density(z: Tensor) -> Tensor:
        accepted = (_mlp(z, negated).exp() + 1).reciprocal()  # ONNX Runtime's own sigmoid is coarse near zero
        return linear(accepted, gain, floor).log().sum(1) + (z * z).sum(1) * -0.5 + constant_term

    return log_density


@torch.no_grad()
def fold(flow: Flow) -> Function:
    """`flow.score` with affine layers merged and constants precomputed. Splines have no such form."""
    if flow.spec.architecture == "nsf":
        return lambda u: flow.score(u) if len(u) else u.sum(1)  # normflows cannot reshape no rows
    run: list[Any] = []
    couplings, affines, constant = [], [], 0.0
    for layer in [*flow.layers, None]:
        if layer is None or isinstance(layer, flows.AffineCouplingBlock):
            affine, log_det = _merged(run, flow.size)
            affines.append(affine)
            run, constant = [], constant + log_det
            couplings += [_weights(layer.flows[1].param_map.net)] if layer else []
        else:
            run.append(layer)
    base, half = _folded_base(flow), flow.size // 2

    def score(u: Tensor) -> Tensor:
        log_scales = []
        for affine, conditioner in zip(affines, couplings, strict=False):
            kept, moved = linear(u, *affine).split([flow.size - half, half], 1)
            shift, raw = _mlp(kept, conditioner).split([half, half], 1)
            log_scales.append(raw.tanh() * -MAX_LOG_SCALE)
            u = torch.cat([kept, (moved - shift) * log_scales[-1].exp()], 1)
        total = base(linear(u, *affines[-1])) + constant
        return total + torch.cat(log_scales, 1).sum(1) if log_scales else total

    return score
