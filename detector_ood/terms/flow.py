"""As `gaussian`, with the paper's flow in place of the normal density along the K widest axes.

    -asinh(4 d / D),   d = -2 (L(w_K) - peak) + |w|^2 - |w_K|^2,   w = S^(-1/2) (x - mean_y)

L is the term `likelihood`, `peak` its value for an untrained flow at the origin, and D the width of the view. An
untrained flow is a normal density, so one that would overfit, and stops early, falls back on that. asinh serves as a
log that is defined below zero.

After Feng et al., "Topology-Matching Normalizing Flows for Out-of-Distribution Detection in Robot Learning", 2023.
"""

import math

from torch import Tensor

from detector_ood.terms.parts.flow_term import FlowTerm
from detector_ood.terms.parts.term import Familiar, Reading, Setting, squares

_MIN_BOXES = 500  # with fewer, too few are held out to tell when a flow overfits


class SubspaceFlow(FlowTerm):
    means: Tensor
    variances: Tensor
    scale: Tensor
    off_scale: Tensor

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name if setting.box_count >= _MIN_BOXES else "gaussian": 1}

    def fit(self, familiar: Familiar) -> None:
        reading, (means, _, variances, _) = familiar.reading, familiar.spread
        whitened = (reading.inside - means[reading.classes]) * variances[:-1].rsqrt()
        self.fit_flow(whitened[:, -self.recipe.subspace :], familiar, means=means, variances=variances)

    def prepare(self) -> None:
        super().prepare()
        self.cache(scale=self.variances[:-1].rsqrt(), off_scale=1 / self.variances[-1])
        self.peak = math.log(self.flow.classes) - self.flow.size / 2 * math.log(2 * math.pi)

    def forward(self, reading: Reading) -> Tensor:
        whitened = (reading.inside - self.means.index_select(0, reading.classes)) * self.scale
        rest, widest = whitened[:, : -self.flow.size], whitened[:, -self.flow.size :]
        distance = 2 * (self.peak - self.log_likelihood(widest)) + squares(rest) + reading.outside * self.off_scale
        return -(4 / reading.values.shape[1] * distance).asinh()
