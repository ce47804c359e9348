"""Boxes that nobody has checked may hold some unknowns. These are told from the shape of the scores."""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

_MAX_SHARE = 0.2
_MIN_BOXES = 100
_HEADROOM = 0.3
_LEVELS = torch.linspace(0.05, 0.65, 13)  # shares of the boxes from the top, where unknowns are few
_ALLOWANCE = 1.2  # the lower tail of familiar boxes may be this much heavier than a normal one


def about_normal(scores: Tensor) -> Tensor:
    """Familiar boxes' scores fall off below their best much as a gamma distribution does, whose log is near normal."""
    best, typical = scores.quantile(0.99), scores.median()
    return -(best + _HEADROOM * (best - typical) - scores).clamp(min=1e-9).log()


def strays(normal: Tensor, seed: int = 0) -> Tensor:
    """A mask of the low scores that are in excess of a normal distribution which fits the upper ones."""
    count, excess = len(normal), torch.zeros(len(normal), dtype=torch.bool)
    if count < _MIN_BOXES:
        return excess
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(seed))  # ties have no order of their own
    order = shuffled[normal[shuffled].argsort(stable=True)]
    ordered, upper, share = normal[order], normal.quantile(1 - _LEVELS), 0.0
    for _ in range(5):  # the fit and the share of strays each depend on the other
        expected = -ndtri(_LEVELS / (1 - share))
        spread = (torch.stack([upper, expected]).cov()[0, 1] / expected.var()).clamp(min=1e-6)
        centre = upper.mean() - spread * expected.mean()
        allowed = _ALLOWANCE * (1 - share) * count * ndtr((ordered - centre) / spread) + 2
        dropped = (torch.arange(1, count + 1) - allowed).cummax(0).values.clamp(0, _MAX_SHARE * count).floor()
        share = float(dropped[-1]) / count
    excess[order] = dropped.diff(prepend=torch.zeros(1)) > 0
    return excess
