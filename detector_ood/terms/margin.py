"""The log-odds of the box's class in a softmax over the class logits alone, without background or objectness.

    logit_y - log sum_k exp(logit_k),   over the other classes k

After Hendrycks and Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution Examples", 2017.
"""

from torch import Tensor

from detector_ood.terms.parts.logit_term import FAR, LogitTerm, with_rivals
from detector_ood.terms.parts.term import Familiar, Reading, Setting


class Margin(LogitTerm):
    mask: Tensor

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return with_rivals(name, view, setting)

    def fit(self, familiar: Familiar) -> None:
        self.keep_layout(familiar)

    def prepare(self) -> None:
        self.cache(mask=-FAR * ~self.is_class)

    def forward(self, reading: Reading) -> Tensor:
        gaps, own = self.over_own(reading)
        return -(gaps + self.mask).scatter(1, own, -FAR).logsumexp(1)
