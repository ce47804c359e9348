"""From views to `ood_log_likelihood`: a weighted sum of terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from detector_ood.core.fitted import Fitted
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import SIZE
from detector_ood.score.standardiser import Standardiser, log_tail
from detector_ood.score.view_terms import ViewTerms


class TermSum(Fitted):
    """`sum_t weight_t * log_tail(standardised term t)`, which is at most zero.

    The paper's single flow needs no common scale, so there the term stands as it is.
    """

    classes: Tensor  # (L + 1,) each label's class
    weights: Tensor  # (T,)
    weights_by_view: Tensor  # (V, T) the same, each in the row of its view

    def __init__(self, terms: Mapping[str, Sequence[str]], recipe: Recipe) -> None:
        super().__init__()
        self.terms = {view: list(names) for view, names in terms.items()}
        self.views: Any = nn.ModuleList(ViewTerms(view, names, recipe) for view, names in terms.items())
        self.standardiser = Standardiser() if recipe.has_terms else None

    def prepare(self) -> None:
        self.cache(weights_by_view=torch.block_diag(*self.weights.split([len(each) for each in self.terms.values()])))

    @property
    def view_weights(self) -> dict[str, float]:
        return dict(zip(self.terms, self.weights_by_view.sum(1).tolist(), strict=True))

    def raw_terms(self, views: Mapping[str, Tensor], classes: Tensor) -> Tensor:
        """(N, T), not yet standardised."""
        return torch.stack([column for each in self.views for column in each(views[each.name], classes)], 1)

    def forward(self, views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """(N, V): each view's part of the sum."""
        classes = self.classes.index_select(0, labels)
        terms = self.raw_terms(views, classes)
        if self.standardiser is not None:
            terms = log_tail(self.standardiser(terms, classes, views.get(SIZE)))
        return linear(terms, self.weights_by_view)
