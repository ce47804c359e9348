"""A head's whole computation, as one module."""

from collections.abc import Mapping

from torch import Tensor, nn

from detector_ood.core.views import SIZE, finite_rows
from detector_ood.score.calibration import Calibration
from detector_ood.score.sum import TermSum

LOWEST = -1e30  # the log-likelihood of a box whose views are not finite, or so far out that the density underflows


class Score(nn.Module):
    def __init__(self, term_sum: TermSum, calibration: Calibration) -> None:
        super().__init__()
        self.sum, self.calibration = term_sum, calibration

    def forward(self, views: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(N,) log-likelihoods, (N,) p-values, and (N, V) the views' parts, from (N, D) views and (N,) labels."""
        labels = labels.clamp(0, self.calibration.groups.shape[0] - 1)
        views = {name: values for name, values in views.items() if name in (*self.sum.terms, SIZE)}
        parts = self.sum(views, labels)
        total = parts.sum(1)
        total = total.masked_fill(~(finite_rows(views) & (total > LOWEST)), LOWEST)  # a maximum may have dropped a NaN
        return total, self.calibration(total, labels), parts
