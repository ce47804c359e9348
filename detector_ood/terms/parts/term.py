"""What a term is, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.fitted import Fitted
from detector_ood.core.logits import LogitLayout
from detector_ood.core.recipe import Recipe
from detector_ood.core.vocabulary import Vocabulary


class Reading(NamedTuple):
    """One view of N boxes. Classes are the C labels that the fit covered, numbered from 0; C stands for any other."""

    values: Tensor  # (N, D)
    labels: Tensor  # (N,) up to L, which stands for any past the detector's last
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
class Setting:
    """What holds for a whole fit."""

    classes: Tensor  # (L + 1,) each label's class
    box_count: int
    stand_in_count: int = 0
    logits: LogitLayout | None = None
    vocabulary: Vocabulary | None = None
    seed: int = 0

    @property
    def class_count(self) -> int:
        return int(self.classes[-1])


@dataclass(frozen=True)
class Familiar:
    """What a term is fitted on."""

    boxes: Boxes
    reading: Reading
    spread: Spread
    setting: Setting
    stand_ins: Reading  # the detector's boxes on other things than familiar objects; there may be none
    widths: Sequence[int]  # of the views that lie side by side in `inside`: one, except in the joint view


class Term(Fitted):
    """One number a box from one view, higher for a more familiar box."""

    uses_subspace: ClassVar[bool] = True

    def __init__(self, view: str, recipe: Recipe) -> None:
        super().__init__()
        self.view, self.recipe = view, recipe

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        """Which term gets how much of this one's weight: itself, a simpler one, or none if it cannot serve."""
        return {name: 1}

    def fit(self, familiar: Familiar) -> None:
        raise NotImplementedError

    def forward(self, reading: Reading) -> Tensor:
        """(N,)"""
        raise NotImplementedError


def squares(x: Tensor) -> Tensor:
    return (x * x).sum(1)


def dot(x: Tensor, vector: Tensor) -> Tensor:
    """`x @ vector`, which older builds of ONNX Runtime cannot do for no rows."""
    return (x * vector).sum(1)


def class_means(x: Tensor, classes: Tensor, class_count: int, prior_boxes: float = 1e-3) -> Tensor:
    """(C + 1, D), each drawn towards the overall mean as if by so many boxes."""
    totals = x.new_zeros(class_count + 1, x.shape[1]).index_add_(0, classes, x) + prior_boxes * x.mean(0)
    return totals / (classes.bincount(minlength=class_count + 1) + prior_boxes)[:, None]
