"""Table 1: three 2-D densities whose topology a Gaussian base cannot match."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from normflows import distributions
from torch import Tensor

from detector_ood.core.recipe import load_recipe
from detector_ood.flows import Flow, fit_flow

EXTENT, CELLS = 3.5, 280
CELL_AREA = (2 * EXTENT / CELLS) ** 2
_OUTER_RADIUS = 2  # of all three targets' modes


def grid() -> Tensor:
    """Cell centres as (CELLS * CELLS, 2), with the second coordinate running fastest."""
    axis = (torch.arange(CELLS) + 0.5) * 2 * EXTENT / CELLS - EXTENT
    return torch.cartesian_prod(axis, axis)


@dataclass(frozen=True)
class Target:
    distribution: Any
    label: Callable[[Tensor], Tensor]

    def sample(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            points = self.distribution.sample(count)
        return points, self.label(points).long()

    @cached_property
    def mass(self) -> Tensor:
        """Each grid cell's true probability."""
        return self.distribution.log_prob(grid().double()).softmax(0)

    @property
    def floor(self) -> float:
        """`H(u|y)`, the least conditional negative log-likelihood. The two classes are equally likely."""
        return -torch.xlogy(self.mass, 2 * self.mass / CELL_AREA).sum().item()

    @cached_property
    def bridges(self) -> Tensor:
        """The cells between the modes: within their outer radius, but outside the densest 99 % of the true mass."""
        ordered = self.mass.sort(descending=True).values
        return (self.mass < ordered[ordered.cumsum(0) < 0.99][-1]) & (grid().norm(dim=1) < _OUTER_RADIUS)


TARGETS = {
    "moons": Target(distributions.TwoMoons(), lambda u: u[:, 1] > 0),
    "rings": Target(distributions.RingMixture(), lambda u: u[:, 0] > 0),
    "circle": Target(
        distributions.CircularGaussianMixture(), lambda u: (4 * (u[:, 1].atan2(u[:, 0]) + math.pi / 8)).sin() > 0
    ),
}
# Table 1 of Feng et al., for moons, rings and circle.
PUBLISHED: dict[tuple[str, ...], tuple[float, ...]] = {
    ("realnvp", "mog_ib"): (1.179, 2.032, 2.335),
    ("realnvp", "crsb_ib"): (1.066, 1.704, 1.667),
    ("nsf", "mog_ib"): (0.909, 1.647, 1.766),
    ("nsf", "crsb_ib"): (0.906, 1.602, 1.653),
}


class ToyFit(NamedTuple):
    flow: Flow
    nll: float  # -E log p(u|y), which the paper calls KLD; for a base without classes, -E log p(u)
    bridge_mass: float
    accuracy: float
    seconds: float


def fit_toy(target: Target, model: str, seed: int, settings: list[str]) -> ToyFit:
    """`model` is `architecture:variant`."""
    architecture, _, variant = model.partition(":")
    shape = [f"flow.architecture={architecture}", *["flow.blocks=2"] * (architecture == "nsf")]
    recipe = load_recipe(load_recipe("paper-toy").variant(variant), [*shape, *settings])
    train, held_out = target.sample(500_000, 3 * seed), target.sample(8192, 3 * seed + 1)
    start = time.perf_counter()
    flow = fit_flow(train, held_out, 2, recipe.flow, recipe.training, seed, model)
    seconds = time.perf_counter() - start

    # Expectations are sums over the grid, so they carry no sampling noise.
    log_prob = flow.log_prob(grid()).double()
    labels = target.label(grid()).long()
    own = log_prob.gather(1, labels[:, None].clamp(max=log_prob.shape[1] - 1))[:, 0]
    bridge_mass = log_prob.exp().mean(1)[target.bridges].sum().item() * CELL_AREA
    accuracy = target.mass[log_prob.argmax(1) == labels].sum().item()
    return ToyFit(flow, -(target.mass @ own).item(), bridge_mass, accuracy, seconds)
