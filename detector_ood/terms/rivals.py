"""How unusual the box's strongest rival class is.

    -log sum_k exp(3 (g_k - mean_yk) / deviation_yk) / 3,   g_k = logit_k - logit_y,   over the other classes k

Our own. A chair that is a bit of a couch is usual; an elephant that is a bit of a cow is not.
"""

from torch import Tensor

from detector_ood.terms.parts.logit_term import FAR, LogitTerm, with_rivals
from detector_ood.terms.parts.term import Familiar, Reading, Setting, class_means

_SHARPNESS = 3.0
_PRIOR_BOXES = 5.0


class Rivals(LogitTerm):
    means: Tensor  # (C + 1, D)
    deviations: Tensor
    slopes: Tensor
    offsets: Tensor

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return with_rivals(name, view, setting)

    def fit(self, familiar: Familiar) -> None:
        self.keep_layout(familiar)
        (gaps, _), classes, count = (
            self.over_own(familiar.reading),
            familiar.reading.classes,
            familiar.setting.class_count,
        )
        means = class_means(gaps, classes, count)
        variances = class_means((gaps - means[classes]).square(), classes, count, _PRIOR_BOXES)
        self.keep(means=means, deviations=(variances + 1e-6).sqrt())

    def prepare(self) -> None:
        if hasattr(self, "means"):
            slopes = _SHARPNESS / self.deviations * self.is_class
            self.cache(slopes=slopes, offsets=-self.means * slopes - FAR * ~self.is_class)

    def forward(self, reading: Reading) -> Tensor:
        (gaps, own), classes = self.over_own(reading), reading.classes
        unusual = gaps * self.slopes.index_select(0, classes) + self.offsets.index_select(0, classes)
        return unusual.scatter(1, own, -FAR).logsumexp(1) / -_SHARPNESS
