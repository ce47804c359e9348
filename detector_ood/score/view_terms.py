"""The terms of one view, and the subspace that they share."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from detector_ood.core.boxes import Boxes
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import view
from detector_ood.terms import term_class
from detector_ood.terms.parts.subspace import Subspace
from detector_ood.terms.parts.term import Familiar, Reading, Setting


class ViewTerms(nn.Module):
    def __init__(self, name: str, terms: Iterable[str], recipe: Recipe) -> None:
        super().__init__()
        self.name = name
        self.terms: Any = nn.ModuleDict({term: term_class(term)(name, recipe) for term in terms})
        shared = any(term.uses_subspace for term in self.terms.values())
        self.subspace = Subspace(view(name).by_direction, recipe.rank) if shared else None

    def fit(self, boxes: Boxes, stand_ins: Boxes, setting: Setting, widths: Sequence[int] = ()) -> Familiar:
        """Returns what the terms were fitted on."""
        spread: Any = None
        if self.subspace is not None:
            spread = self.subspace.fit(boxes.views[self.name], setting.classes[boxes.labels], setting.class_count)
        good, bad = (
            self.read(each.views[self.name], each.labels, setting.classes[each.labels]) for each in (boxes, stand_ins)
        )
        whole = [good.inside.shape[1]]
        familiar = Familiar(boxes, good, spread, setting, bad, widths if widths and spread is None else whole)
        for term in self.terms.values():
            term.fit(familiar)
        return familiar

    def read(self, values: Tensor, labels: Tensor, classes: Tensor) -> Reading:
        return Reading(values, labels, classes, *((values, values) if self.subspace is None else self.subspace(values)))

    def forward(self, reading: Reading) -> list[Tensor]:
        """One (N,) tensor a term."""
        return [term(reading) for term in self.terms.values()]
