"""The terms of one view, and the subspace that they share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from detector_ood.core.boxes import Boxes, even_sample
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import view
from detector_ood.terms import term_class
from detector_ood.terms.parts.subspace import Subspace
from detector_ood.terms.parts.term import Familiar, Reading

_MAX_ROWS = 40_000  # a covariance gains nothing from more


class ViewTerms(nn.Module):
    def __init__(self, name: str, terms: Iterable[str], recipe: Recipe) -> None:
        super().__init__()
        self.name = name
        self.terms: Any = nn.ModuleDict({term: term_class(term)(name, recipe) for term in terms})
        shared = any(term.uses_subspace for term in self.terms.values())
        self.subspace = Subspace(view(name).by_direction) if shared else None

    def fit(self, boxes: Boxes, class_count: int, seed: int) -> Familiar:
        """The labels of `boxes` are classes below `class_count`. Returns what the terms were fitted on."""
        spread: Any = None
        if self.subspace is not None:
            if len(boxes) > _MAX_ROWS:
                boxes = boxes[torch.from_numpy(even_sample(boxes.labels.numpy(), _MAX_ROWS, seed))]
            spread = self.subspace.fit(boxes.views[self.name], boxes.labels, class_count)
        familiar = Familiar(boxes, self.read(boxes.views[self.name], boxes.labels), spread, seed)
        for term in self.terms.values():
            term.fit(familiar)
        return familiar

    def read(self, values: Tensor, classes: Tensor) -> Reading:
        return Reading(values, classes, *((values, values) if self.subspace is None else self.subspace(values)))

    def forward(self, values: Tensor, classes: Tensor) -> list[Tensor]:
        """One (N,) tensor a term."""
        reading = self.read(values, classes)
        return [term(reading) for term in self.terms.values()]
