"""A fitted flow's score in the fewest operations, derived from its layers."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from normflows import flows
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from detector_ood.flows.bases import Mixture, Resampled
from detector_ood.flows.blocks import MAX_LOG_SCALE
from detector_ood.flows.flow import Flow

Affine = tuple[Tensor, Tensor]  # a weight and a bias


def _merged(layers: Sequence[Any], size: int) -> tuple[Affine, float]:
    """A run of affine layers as one, read off from where it sends the origin and the axes, and its `log|det J|`."""
    points, log_det = torch.cat([torch.zeros(1, size), torch.eye(size)]).double(), 0.0
    for layer in layers:
        points, step = copy.deepcopy(layer).double().inverse(points)
        log_det += step.mean().item()
    return ((points[1:] - points[0]).T.float(), points[0].float()), log_det


def _linear_layers(net: nn.Sequential) -> list[Affine]:
    return [(layer.weight.detach(), layer.bias.detach()) for layer in net if isinstance(layer, nn.Linear)]


class _Folded(nn.Module):
    """Holds derived tensors, which stay out of checkpoints."""

    def __init__(self, layers: Sequence[Affine]) -> None:
        super().__init__()
        for index, (weight, bias) in enumerate(layers):
            self.register_buffer(f"weight{index}", weight.contiguous(), persistent=False)
            self.register_buffer(f"bias{index}", bias.contiguous(), persistent=False)

    def layers(self) -> list[Affine]:
        tensors: Any = iter(self._buffers.values())
        return list(zip(tensors, tensors, strict=True))


def _mlp(x: Tensor, layers: Sequence[Affine]) -> Tensor:
    for layer in layers[:-1]:
        x = linear(x, *layer).relu_()
    return linear(x, *layers[-1])


class _Coupling(_Folded):
    """An affine map, then a coupling. Gives the new point and the log-scales."""

    def __init__(self, affine: Affine, conditioner: Sequence[Affine]) -> None:
        super().__init__([affine, *conditioner])
        self.kept, self.moved = (len(affine[1]) + 1) // 2, len(affine[1]) // 2

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        affine, *conditioner = self.layers()
        kept, moved = linear(u, *affine).split_with_sizes([self.kept, self.moved], 1)
        shift, raw = _mlp(kept, conditioner).split_with_sizes([self.moved, self.moved], 1)
        log_scale = -MAX_LOG_SCALE * raw.tanh()
        return torch.cat([kept, (moved - shift) * log_scale.exp()], 1), log_scale


class _MixtureBase(_Folded):
    def __init__(self, affine: Affine, base: Mixture, log_det: float) -> None:
        squares, slopes, constant = base.quadratic_form()
        super().__init__([affine, (torch.cat([squares, slopes], 1), constant + log_det)])

    def forward(self, u: Tensor) -> Tensor:
        affine, quadratic = self.layers()
        z = linear(u, *affine)
        return linear(torch.cat([z * z, z], 1), *quadratic).logsumexp(1)


class _ResampledBase(_Folded):
    def __init__(self, affine: Affine, base: Resampled, log_det: float) -> None:
        *hidden, (weight, bias) = _linear_layers(base.acceptance)
        log_gain, log_alpha = base.log_weights(base.z)
        total = log_gain.exp()[None], log_alpha.exp().sum()[None].clamp(min=1e-37)
        super().__init__([affine, *hidden, (-weight, -bias), total])
        self.constant = log_det - 0.5 * base.size * math.log(2 * math.pi)

    def forward(self, u: Tensor) -> Tensor:
        affine, *negated_acceptance, total = self.layers()
        z = linear(u, *affine)
        accepted = (-softplus(_mlp(z, negated_acceptance))).exp()  # ONNX Runtime's sigmoid is coarse near zero
        return linear(accepted, *total)[:, 0].log() - 0.5 * (z * z).sum(1) + self.constant


class FoldedFlow(nn.Module):
    """`flow.score`, with affine layers merged and constants precomputed. Splines have no such form."""

    @torch.no_grad()
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.couplings = nn.ModuleList()
        run: list[Any] = []
        log_det = 0.0
        for layer in flow.layers:
            if isinstance(layer, flows.AffineCouplingBlock):
                affine, step = _merged(run, flow.size)
                self.couplings.append(_Coupling(affine, _linear_layers(layer.flows[1].param_map.net)))
                run, log_det = [], log_det + step
            else:
                run.append(layer)
        affine, step = _merged(run, flow.size)
        kind: Any = _ResampledBase if isinstance(flow.base, Resampled) else _MixtureBase
        self.base = kind(affine, flow.base, log_det + step)

    def forward(self, u: Tensor) -> Tensor:
        log_scales = []
        for coupling in self.couplings:
            u, log_scale = coupling(u)
            log_scales.append(log_scale)
        return self.base(u) + torch.cat(log_scales, 1).sum(1) if log_scales else self.base(u)
