"""What teaching adds to a score.

    score + max(typical - score, 0) * sigmoid(2 f) - weight * softplus(2 (u - 1))

`u` is how far the box lies towards the unknown examples, in standard deviations of familiar boxes, and `f` the log-odds
that it is like the fine ones. Both are linear. A box that is next to identical to an example gets its verdict.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from detector_ood.core.fitted import Fitted
from detector_ood.score.memory import FAMILIAR, side_by_side
from detector_ood.terms.parts.term import squares

TAUGHT = "taught"  # its column among a score's parts
SAME = 0.01  # a squared distance, where that between two familiar boxes is about 2
_NAMED_FROM = 1.5
_FAR = 1e6


class Lesson(Fitted):
    centre: Tensor  # (D,)
    scale: Tensor  # (D,)
    directions: Tensor  # (2, D) for `u` and `f`
    biases: Tensor
    reaches: Tensor  # (L + 1,) 1 for the labels that it has seen a box of, and so can speak about
    levels: Tensor  # (3,) the weight, a typical familiar score, and one below all of them
    examples: Tensor  # (E, D), centred and scaled
    names: Tensor  # (E,)
    exact_examples: Tensor
    example_squares: Tensor

    def __init__(self, view_names: list[str]) -> None:
        super().__init__()
        self.view_names = view_names

    def prepare(self) -> None:
        self.cache(exact_examples=self.examples.float(), example_squares=squares(self.examples.float()))

    def _read(self, views: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """(N, 2) `u` and `f`, and (N, E) the squared distances to the examples."""
        x = (side_by_side(views, self.view_names) - self.centre) * self.scale
        distances = squares(x)[:, None] + linear(-2 * x, self.exact_examples, self.example_squares)
        return linear(x, self.directions, self.biases), distances

    def forward(self, views: Mapping[str, Tensor], labels: Tensor, scores: Tensor) -> Tensor:
        """(N,) what is added to the scores."""
        (leanings, distances), (weight, typical, lowest) = self._read(views), self.levels.unbind()
        taught = scores + change(scores, leanings, weight, typical) * self.reaches.index_select(0, labels)
        distance, nearest = distances.min(1)
        is_fine = self.names.index_select(0, nearest) == FAMILIAR
        copied = torch.where(is_fine, taught.maximum(typical), taught.minimum(lowest))
        return torch.where(distance < SAME, copied, taught) - scores

    def name_of(self, views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """(N,) the name of the nearest unknown example for a box that is like them, and otherwise `FAMILIAR`."""
        leanings, distances = self._read(views)
        distance, nearest = distances.min(1)
        likeliest = self.names[(distances + _FAR * (self.names == FAMILIAR)).argmin(1)]
        is_like = leanings[:, 0] * self.reaches[labels] > _NAMED_FROM
        return torch.where(distance < SAME, self.names[nearest], torch.where(is_like, likeliest, FAMILIAR))


def change(scores: Tensor, leanings: Tensor, weight: Tensor, typical: Tensor) -> Tensor:
    unknown, fine = leanings.unbind(1)
    return (typical - scores).relu() * (2 * fine).sigmoid() - weight * softplus(2 * (unknown - 1))
