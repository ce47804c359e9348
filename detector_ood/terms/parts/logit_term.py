"""Terms that know which logit is the box's own class, and which are its rivals."""

import torch
from torch import Tensor

from detector_ood.core.views import LOGITS
from detector_ood.terms.parts.term import Familiar, Reading, Setting, Term

FAR = 1e4


class LogitTerm(Term):
    uses_subspace = False
    columns: Tensor  # (L + 1,) each label's own
    is_class: Tensor  # (D,)

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name: 1} if view == LOGITS and setting.logits else {}

    def keep_layout(self, familiar: Familiar, **tensors: Tensor) -> None:
        layout, width = familiar.setting.logits, torch.arange(familiar.reading.values.shape[1])
        if layout is None:
            raise ValueError("the logits' columns are not known")
        columns = torch.arange(layout.label_count + 1) + layout.stop - layout.label_count
        is_class = (layout.start <= width) & (width < layout.stop)
        self.keep(columns=columns.clamp(0, layout.stop - 1), is_class=is_class, **tensors)

    def over_own(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """(N, D) each logit less the box's own, and (N, 1) its own column."""
        column = self.columns.index_select(0, reading.labels)[:, None]
        return reading.values - reading.values.gather(1, column), column


def with_rivals(name: str, view: str, setting: Setting) -> dict[str, float]:
    return {name: 1} if view == LOGITS and setting.logits and setting.logits.class_count > 1 else {}
