"""From views to `ood_log_likelihood`: the paper's single flow, or a weighted sum of several views' terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.flows import Flow
from detector_ood.flows.fold import fold
from detector_ood.head.terms import ViewModel, prepared

# Each gives (N, V): every view's part of the log-likelihood.
Parts = Callable[[Mapping[str, Tensor], Tensor], Tensor]
SIZE_RANGE = 2.5  # in standard deviations; the correction for size is not carried beyond what was seen


@dataclass(frozen=True)
class FlowDensity:
    """Eq. 7 on one view."""

    view: str
    flow: Flow

    @property
    def view_weights(self) -> dict[str, float]:
        return {self.view: 1.0}

    def compile(self) -> Parts:
        score = fold(self.flow)
        return lambda views, labels: score(views[self.view]).unsqueeze(1)


@dataclass(frozen=True)
class Standardiser:
    """Puts each of T terms on one scale: standard deviations from what familiar boxes of that class and size get."""

    offsets: Tensor  # (C + 1, T)
    size_scale: Tensor  # (2,) the mean and deviation of `size`
    size_slopes: Tensor  # (T, 2) for the standardised size and its square
    deviations: Tensor  # (T,)

    def __call__(self, terms: Tensor, classes: Tensor, size: Tensor | None) -> Tensor:
        terms = terms - torch.index_select(self.offsets, 0, classes)
        if size is not None:
            terms = terms - linear(size_powers(size, self.size_scale), self.size_slopes)
        return terms / self.deviations


def size_powers(size: Tensor, scale: Tensor) -> Tensor:
    standard = ((size - scale[0]) / scale[1]).clamp(-SIZE_RANGE, SIZE_RANGE)
    return torch.cat([standard, standard * standard], 1)


def log_tail(standard: Tensor) -> Tensor:
    """Near `log Phi`: a term can speak strongly against a box, but never strongly for it."""
    return torch.nn.functional.softplus(standard * -1.7) * -1


@dataclass(frozen=True)
class TermDensity:
    """`sum_t weight_t * log_tail(standardised term t)`, which is at most zero."""

    terms: Mapping[str, Sequence[str]]  # by view
    models: Mapping[str, ViewModel]
    classes: Tensor  # (L + 1,) each label's class index
    standardiser: Standardiser
    weights: Tensor  # (T,)

    @property
    def _by_view(self) -> Tensor:
        """(V, T): the weights, each in the row of its view."""
        return torch.block_diag(*self.weights.split([len(each) for each in self.terms.values()]))

    @property
    def view_weights(self) -> dict[str, float]:
        return dict(zip(self.terms, self._by_view.sum(1).tolist(), strict=True))

    def compile(self) -> Parts:
        raw_terms, by_view = compile_terms(self.models, self.terms), self._by_view

        def parts(views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
            classes = torch.index_select(self.classes, 0, labels)
            return linear(log_tail(self.standardiser(raw_terms(views, classes), classes, views.get("size"))), by_view)

        return parts


def compile_terms(models: Mapping[str, ViewModel], terms: Mapping[str, Sequence[str]]) -> Parts:
    """A function from views and class indices to all (N, T) terms, not yet standardised."""
    compiled = {view: models[view].compile(names) for view, names in terms.items()}
    return lambda views, classes: torch.cat(
        [column for view, columns in compiled.items() for column in columns(prepared(view, views[view]), classes)], 1
    )


Density = FlowDensity | TermDensity
