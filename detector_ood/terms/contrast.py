"""How much likelier the box is under its class than under all classes together.

    asinh(d_all - d_y),   the squared Mahalanobis distances to the overall mean and to that of the class

Ren et al., "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection", 2021.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.terms.parts.term import Familiar, Reading, Setting, Term, squares


class Contrast(Term):
    means: Tensor
    variances: Tensor
    between: Tensor  # the directions in which the classes differ: `S^-1 - between' between` is the overall precision
    pulls: Tensor
    lengths: Tensor

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name: 1} if setting.class_count > 1 else {}

    def fit(self, familiar: Familiar) -> None:
        means, shares, variances, _ = familiar.spread
        scale = variances[:-1].rsqrt()
        _, strengths, directions = torch.linalg.svd(means * shares.sqrt()[:, None] * scale, full_matrices=False)
        between = directions * (strengths / (1 + strengths**2).sqrt())[:, None] * scale
        self.keep(means=means, variances=variances, between=between)

    def prepare(self) -> None:
        pulls = self.means / self.variances[:-1]
        self.cache(pulls=2 * pulls, lengths=(pulls * self.means).sum(1))

    def forward(self, reading: Reading) -> Tensor:
        classes, inside = reading.classes, reading.inside
        gain = (inside * self.pulls.index_select(0, classes)).sum(1) - self.lengths.index_select(0, classes)
        return (gain - squares(linear(inside, self.between))).asinh()
