"""The view itself, for one that is already higher for a more familiar box, as `support` is.

    mean(x)

Our own.
"""

from torch import Tensor

from detector_ood.core.views import view as kind_of
from detector_ood.terms.parts.term import Familiar, Reading, Setting, Term


class Level(Term):
    uses_subspace = False

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name: 1} if kind_of(view).is_level else {}

    def fit(self, familiar: Familiar) -> None:
        """There is nothing to fit: the sum standardises each term."""

    def forward(self, reading: Reading) -> Tensor:
        return reading.values.mean(1)
