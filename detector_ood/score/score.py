"""A head's whole computation, as one module."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from detector_ood.core.tracing import is_compiling
from detector_ood.core.views import SIZE, finite_rows, needs_encoder
from detector_ood.score.calibration import Calibration
from detector_ood.score.lesson import TAUGHT, Lesson
from detector_ood.score.relief import Relief
from detector_ood.score.sum import TermSum

LOWEST = -1e30  # the log-likelihood of a box whose views are not finite or far out, or whose label the detector lacks


class Score(nn.Module):
    """`fallback` judges the labels that `sum` has no class for, by terms that need no box of the class."""

    label_limit: int | None = None  # the detector's number of labels, if that is known

    def __init__(
        self,
        term_sum: TermSum,
        fallback: TermSum | None,
        calibration: Calibration,
        relief: Relief | None = None,
        lesson: Lesson | None = None,
    ) -> None:
        super().__init__()
        self.sum, self.fallback, self.calibration = term_sum, fallback, calibration
        self.relief, self.lesson = relief, lesson
        self._term_views = list(dict.fromkeys([*term_sum.terms, *(fallback.terms if fallback else ())]))
        self.view_names = self._term_views if lesson is None else [*self._term_views, TAUGHT]

    def teachable_views(self, at_hand: Collection[str]) -> list[str]:
        """Those that every box has: not that of a second network which is asked only in doubt."""
        read = [name for name in (*self._term_views, SIZE) if name in at_hand]
        return [name for name in dict.fromkeys(read) if not (self.sum.asks_in_doubt and needs_encoder([name]))]

    @property
    def is_covered(self) -> Tensor:
        """(L + 1,) whether `sum` has a class for each label."""
        return self.sum.classes != self.sum.classes[-1:]

    def parts(self, views: Mapping[str, Tensor], labels: Tensor, class_free: bool = False) -> Tensor:
        """(N, V): what each of `view_names` adds to the log-likelihood. With `class_free`, no class is covered."""
        parts = self.sum(views, labels)
        parts = self._spread_out(self.sum, parts if self.relief is None else self.relief(views, parts))
        if self.fallback is not None:
            covered = self.is_covered.index_select(0, labels)
            if class_free or not (_runs_eagerly() and covered.all()):
                others = self._spread_out(self.fallback, self.fallback(views, labels))
                parts = others if class_free else torch.where(covered[:, None], parts, others)
        return (
            parts if self.lesson is None else torch.cat([parts, self.lesson(views, labels, parts.sum(1))[:, None]], 1)
        )

    def _spread_out(self, term_sum: TermSum, parts: Tensor) -> Tensor:
        if list(term_sum.terms) == self._term_views:
            return parts
        own, nothing = dict(zip(term_sum.terms, parts.unbind(1), strict=True)), torch.zeros_like(parts[:, 0])
        return torch.stack([own.get(name, nothing) for name in self._term_views], 1)

    def in_doubt(self, views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """The boxes for which a second network's view counts. Its values in `views` do not matter."""
        labels = self.known(labels)
        doubt = self.sum.in_doubt(self.sum(views, labels))
        if self.fallback is None:
            return doubt
        return torch.where(self.is_covered[labels], doubt, self.fallback.in_doubt(self.fallback(views, labels)))

    def known(self, labels: Tensor) -> Tensor:
        """Labels past the detector's last share one entry of every table."""
        return labels.clamp(0, self.sum.classes.shape[0] - 1)

    def forward(self, views: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(N,) log-likelihoods, (N,) p-values, and (N, V) the views' parts, from (N, D) views and (N,) labels."""
        is_label = labels >= 0 if self.label_limit is None else (labels >= 0) & (labels < self.label_limit)
        labels, views = self.known(labels), {name: views[name] for name in (*self.view_names, SIZE) if name in views}
        parts = self.parts(views, labels)
        total = parts.sum(1)
        total = total.masked_fill(
            ~(finite_rows(views) & (total > LOWEST) & is_label), LOWEST
        )  # a maximum may have dropped a NaN
        return total, self.calibration(total, labels), parts


def _runs_eagerly() -> bool:
    """Only then may a step be skipped for the boxes at hand: a graph has to serve all."""
    return not (torch.jit.is_tracing() or is_compiling())
