"""A poor picture makes a detector less sure of familiar things too. Its features show that, and are allowed for."""

from collections.abc import Mapping

import torch
from torch import Tensor

from detector_ood.core.fitted import Fitted
from detector_ood.score.memory import unit
from detector_ood.terms.parts.term import dot

_LEAST_KEPT = 0.1


class Relief(Fitted):
    """Gives back `max(bias + sum_v direction_v . x_v / |x_v|, 0)` of what the terms took, but never all of it."""

    direction: Tensor
    bias: Tensor

    def __init__(self, view_names: list[str]) -> None:
        super().__init__()
        self.view_names = view_names

    def features(self, views: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([unit(views[name]) for name in self.view_names], 1)

    def forward(self, views: Mapping[str, Tensor], parts: Tensor) -> Tensor:
        return relieved(parts, dot(self.features(views), self.direction) + self.bias)


def relieved(parts: Tensor, relief: Tensor) -> Tensor:
    """(N, V) parts that keep their shares."""
    return parts * (1 + relief.relu() / (parts.sum(1) - 1e-6)).clamp(min=_LEAST_KEPT)[:, None]
