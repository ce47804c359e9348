"""The leading directions of one view, which its terms share."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.core.fitted import Fitted
from detector_ood.terms.parts.term import Spread, squares

_SOFTNESS = 2.0


class Subspace(Fitted):
    """At most `rank` axes, uncorrelated within a class and in rising order of variance."""

    centre: Tensor  # (D,)
    axes: Tensor  # (R, D)
    exact_axes: Tensor

    def __init__(self, by_direction: bool, rank: int) -> None:
        super().__init__()
        self.by_direction, self.rank = by_direction, rank

    def scaled(self, x: Tensor) -> Tensor:
        return x * (squares(x) + 1e-12).rsqrt()[:, None] if self.by_direction else x

    def fit(self, values: Tensor, classes: Tensor, class_count: int) -> Spread:
        """A class without boxes gets the overall mean."""
        x, counts = self.scaled(values), classes.bincount(minlength=class_count + 1)
        centre, size = x.mean(0), x.shape[1]
        x = x - centre
        means = torch.zeros(class_count + 1, size).index_add_(0, classes, x) / counts.clamp(min=1)[:, None]
        residuals = x - means[classes]

        leading = _leading_directions(x, self.rank)
        inside, total_variance = (residuals @ leading).double(), squares(residuals).double().mean()
        variances, turn = torch.linalg.eigh(inside.T @ inside / len(x))
        self.keep(
            centre=centre, axes=(leading @ turn.float()).T.to(torch.float16 if size > self.rank else torch.float32)
        )

        off_subspace = (total_variance - variances.sum()) / max(size - self.rank, 1)
        variances = torch.cat([variances, off_subspace[None]]).clamp(min=0).float()
        mean_variance, shrinkage = max(float(total_variance) / size, 1e-10), _shrinkage(residuals)
        return Spread(
            means=means @ self.exact_axes.T,
            shares=counts / len(x),
            variances=(1 - shrinkage) * variances + shrinkage * mean_variance,
            soft_variances=variances + _SOFTNESS * mean_variance,
        )

    def prepare(self) -> None:
        self.cache(exact_axes=self.axes.float())
        self.is_whole = self.axes.shape[0] == self.axes.shape[1]

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """(N, R) coordinates, and the (N,) squared length of the rest."""
        centred = self.scaled(values) - self.centre
        inside = linear(centred, self.exact_axes)
        return inside, torch.zeros_like(inside[:, 0]) if self.is_whole else (squares(centred) - squares(inside)).relu()


def _shrinkage(residuals: Tensor) -> float:
    """Ledoit and Wolf's weight for the mean variance."""
    count, size = residuals.shape
    gram = residuals.T @ residuals if count > size else residuals @ residuals.T  # both have the covariance's norm
    total, lengths = (gram.double() / count).square().sum(), squares(residuals).double()
    noise = (lengths.square().mean() - total) / count
    return float((noise / (total - lengths.mean() ** 2 / size)).nan_to_num(1).clamp(1e-4, 1))


def _leading_directions(x: Tensor, rank: int) -> Tensor:
    """(D, R) orthonormal columns that about span the R leading principal axes. What they miss counts as residual."""
    if x.shape[1] <= rank:
        return torch.eye(x.shape[1])
    basis = torch.randn(x.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    return basis
