"""The distance to the mean of the box's own class.

    -log d,   d = (x - mean_y)' S^-1 (x - mean_y),   S the covariance within classes

Lee et al., "A Simple Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks", 2018.
"""

from torch import Tensor

from detector_ood.terms.parts.term import Familiar, Reading, Term, squares


class Gaussian(Term):
    means: Tensor
    variances: Tensor
    scale: Tensor
    off_scale: Tensor

    def fit(self, familiar: Familiar) -> None:
        self.keep(means=familiar.spread.means, variances=familiar.spread.variances)

    def prepare(self) -> None:
        self.cache(scale=self.variances[:-1].rsqrt(), off_scale=1 / self.variances[-1])

    def forward(self, reading: Reading) -> Tensor:
        offset = (reading.inside - self.means.index_select(0, reading.classes)) * self.scale
        return -(squares(offset) + reading.outside * self.off_scale + 1e-6).log()
