"""Puts all terms on one scale."""

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, softplus

from detector_ood.core.fitted import Fitted

_SIZE_RANGE = 2.5  # in standard deviations; the correction for size is not carried beyond what was seen
_CLASS_PRIOR_BOXES = 3.0  # how far a rare class's offsets are drawn towards the overall ones


class Standardiser(Fitted):
    """Each of T terms in standard deviations from what familiar boxes of that class and size get."""

    offsets: Tensor  # (C + 1, T)
    size_scale: Tensor  # (2,) the mean and deviation of the sizes
    size_slopes: Tensor  # (T, 2) for the standardised size and its square
    deviations: Tensor  # (T,)

    def fit(self, terms: Tensor, classes: Tensor, sizes: Tensor | None, class_count: int) -> None:
        """A ridge regression on class and size: a small box averages fewer cells, so it lies further out."""
        sizes = torch.zeros(len(terms), 1) if sizes is None else sizes
        self.keep(size_scale=torch.stack([sizes.mean(), sizes.std().clamp(min=1e-3)]))
        predictors = torch.cat([one_hot(classes, class_count + 1), self._powers(sizes)], 1).double()
        centre, overall = predictors.mean(0), terms.double().mean(0)
        predictors -= centre
        penalty = _CLASS_PRIOR_BOXES * torch.eye(predictors.shape[1])
        slopes = torch.linalg.solve(predictors.T @ predictors + penalty, predictors.T @ (terms - overall))
        self.keep(
            offsets=(slopes[:-2] + overall - centre @ slopes).float(),
            size_slopes=slopes[-2:].T.float().contiguous(),
            deviations=(terms - overall - predictors @ slopes).std(0).clamp(min=1e-4).float(),
        )

    def _powers(self, sizes: Tensor) -> Tensor:
        standard = ((sizes - self.size_scale[0]) / self.size_scale[1]).clamp(-_SIZE_RANGE, _SIZE_RANGE)
        return torch.cat([standard, standard * standard], 1)

    def forward(self, terms: Tensor, classes: Tensor, sizes: Tensor | None) -> Tensor:
        terms = terms - self.offsets.index_select(0, classes)
        if sizes is not None:
            terms = terms - linear(self._powers(sizes), self.size_slopes)
        return terms / self.deviations


def log_tail(standard: Tensor) -> Tensor:
    """Near the log of the normal distribution function: a term can lower a box's score a lot, but not raise it."""
    return -softplus(-1.7 * standard)
