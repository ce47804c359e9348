"""How sure the detector is of the class and of the object. It has one scale for every class.

    log softmax_y(class logits) + log(confidence) / 4

The confidence is the softmax over all logits, or the sigmoid of the class's logit times that of any objectness.

After Hendrycks and Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution Examples", 2017.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from detector_ood.terms.parts.logit_term import FAR, LogitTerm
from detector_ood.terms.parts.term import Familiar, Reading, dot


class Certainty(LogitTerm):
    is_softmax: Tensor
    mask: Tensor
    is_objectness: Tensor

    def fit(self, familiar: Familiar) -> None:
        layout = familiar.setting.logits
        self.keep_layout(familiar, is_softmax=torch.tensor(layout is not None and layout.activation == "softmax"))

    def prepare(self) -> None:
        self.cache(mask=-FAR * ~self.is_class, is_objectness=(~self.is_class).float())
        self.normalised = bool(self.is_softmax)

    def forward(self, reading: Reading) -> Tensor:
        gaps, own = self.over_own(reading)
        if self.normalised:
            doubt = gaps.logsumexp(1)
        else:
            doubts = softplus(-reading.values)
            doubt = doubts.gather(1, own)[:, 0] + dot(doubts, self.is_objectness)
        return -doubt / 4 - (gaps + self.mask).logsumexp(1)
