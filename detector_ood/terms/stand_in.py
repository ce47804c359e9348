"""The direction that leads from the detector's boxes on other things, in the fit's own images, to its familiar ones.

    w . (x - mean_y),   w by ridge regression between the two kinds, which count equally

After Hendrycks et al., "Deep Anomaly Detection with Outlier Exposure", 2019, but the outliers are not brought in.
"""

import torch
from torch import Tensor

from detector_ood.terms.parts.term import Familiar, Reading, Setting, Term, class_means, dot, squares

_RIDGE = 0.03  # as a share of each view's variance within a class
_FEW = 10


class StandIn(Term):
    uses_subspace = False
    direction: Tensor  # (R,)
    offsets: Tensor  # (C + 1,)

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        count = setting.stand_in_count
        return {name: count / (count + _FEW)} if count >= _FEW else {}

    def fit(self, familiar: Familiar) -> None:
        means = class_means(familiar.reading.inside, familiar.reading.classes, familiar.setting.class_count)
        good, bad = (each.inside - means[each.classes] for each in (familiar.reading, familiar.stand_ins))
        if not len(bad):  # all of them lie in the images that are held out
            bad = good
        centre = (good.mean(0) + bad.mean(0)) / 2
        covariance = sum((each - centre).T @ (each - centre) / len(each) for each in (good, bad)) / 2
        variances = torch.cat(
            [squares(part).mean().expand(part.shape[1]) for part in good.split(list(familiar.widths), 1)]
        )
        scale = (variances + 1e-12).rsqrt()
        covariance = covariance * scale * scale[:, None] + _RIDGE * torch.eye(len(scale))
        direction = scale * torch.linalg.solve(covariance, scale * (good.mean(0) - centre))
        self.keep(direction=direction, offsets=means @ direction)

    def forward(self, reading: Reading) -> Tensor:
        return dot(reading.inside, self.direction) - self.offsets.index_select(0, reading.classes)
