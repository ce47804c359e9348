"""What a term is, and what it gets."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.fitted import Fitted
from detector_ood.core.recipe import Recipe


class Reading(NamedTuple):
    """One view of N boxes. Classes are the C labels that the fit covered, numbered from 0; C stands for any other."""

    values: Tensor  # (N, D)
    classes: Tensor  # (N,)
    inside: Tensor  # (N, R) coordinates in the view's subspace, if a term of this view uses it
    outside: Tensor  # (N,) the squared length of what lies off it


class Spread(NamedTuple):
    """How familiar boxes lie in a subspace whose R axes are uncorrelated within a class."""

    means: Tensor  # (C + 1, R); the last, the overall mean, serves labels that the fit did not cover
    shares: Tensor  # (C + 1,) of the boxes
    variances: Tensor  # (R + 1,) within a class, along each axis and then off the subspace; Ledoit-Wolf shrunk
    soft_variances: Tensor  # (R + 1,) shrunk much further: the metric for neighbours


@dataclass(frozen=True)
class Familiar:
    """What a term is fitted on."""

    boxes: Boxes
    reading: Reading
    spread: Spread
    seed: int


class Term(Fitted):
    """One number a box from one view, higher for a more familiar box."""

    uses_subspace: ClassVar[bool] = True

    def __init__(self, view: str, recipe: Recipe) -> None:
        super().__init__()
        self.view, self.recipe = view, recipe

    @classmethod
    def substitute(cls, name: str, box_count: int, class_count: int) -> str | None:
        """The term that serves with this many boxes and classes: this one, a simpler one, or none."""
        return name

    def fit(self, familiar: Familiar) -> None:
        raise NotImplementedError

    def forward(self, reading: Reading) -> Tensor:
        """(N,)"""
        raise NotImplementedError


def squares(x: Tensor) -> Tensor:
    return (x * x).sum(1)
