"""A weighted sum of terms."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from detector_ood.core.boxes import Boxes, even_sample
from detector_ood.core.fitted import Fitted
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import JOINT, SIZE, Source, view
from detector_ood.score.standardiser import Standardiser, log_tail
from detector_ood.score.view_terms import ViewTerms
from detector_ood.terms.parts.term import Familiar, Reading, Setting, dot

_MAX_ROWS = 40_000  # a covariance gains nothing from more


class TermSum(Fitted):
    """`sum_t weight_t * log_tail(standardised term t)`, which is at most zero.

    Terms that have a scale of their own, as the paper's single flow does, stand in the sum as they are. If the recipe
    has a share of `doubt`, a second network's terms count only where the others leave the box in doubt. The joint
    view comes last: it is the detector's views side by side, each in its subspace.
    """

    classes: Tensor  # (L + 1,) each label's class
    weights: Tensor  # (T,)
    doubt_below: Tensor  # () the sum without a second network, below which that network is asked
    weights_by_view: Tensor  # (V, T) the weights, each in the row of its view
    is_costly: Tensor  # (V,) 1 for a second network's view

    def __init__(self, terms: Mapping[str, Iterable[str]], recipe: Recipe, standardised: bool) -> None:
        super().__init__()
        self.terms = {name: list(each) for name, each in terms.items()}
        self.views: Any = nn.ModuleList(ViewTerms(name, each, recipe) for name, each in terms.items())
        self.joined = [name for name in terms if view(name).source not in (Source.PICTURE, Source.JOINT)]
        self.standardiser = Standardiser() if standardised else None
        self.asks_in_doubt = recipe.doubt < 1

    def prepare(self) -> None:
        self.cache(
            weights_by_view=torch.block_diag(*self.weights.split([len(each) for each in self.terms.values()])),
            is_costly=torch.tensor([view(name).source is Source.PICTURE for name in self.terms]).to(self.weights),
        )

    @property
    def view_weights(self) -> dict[str, float]:
        return dict(zip(self.terms, self.weights_by_view.sum(1).tolist(), strict=True))

    def rescale(self, factor: Tensor, offset: Tensor) -> None:
        """The offset goes to the first view's part."""
        self.keep(weights=self.weights * factor, offsets=pad(offset[None], (0, len(self.terms) - 1)))
        if self.asks_in_doubt:
            self.keep(doubt_below=self.doubt_below * factor + offset)

    def fit_terms(self, boxes: Boxes, stand_ins: Boxes, setting: Setting) -> Familiar:
        """Returns what the first view's terms were fitted on."""
        if len(boxes) > _MAX_ROWS and any(each.subspace is not None for each in self.views):
            boxes = boxes[torch.from_numpy(even_sample(boxes.labels.numpy(), _MAX_ROWS, setting.seed))]
        seen: dict[str, Familiar] = {}
        for each in self.views:
            if each.name != JOINT:
                seen[each.name] = each.fit(boxes, stand_ins, setting)
                continue
            good, bad = (
                [getattr(seen[name], kind).inside for name in self.joined] for kind in ("reading", "stand_ins")
            )
            joint = [
                replace(own, views={JOINT: torch.cat(parts, 1)}) for own, parts in ((boxes, good), (stand_ins, bad))
            ]
            each.fit(*joint, setting, [part.shape[1] for part in good])
        return next(iter(seen.values()))

    def raw_terms(self, views: Mapping[str, Tensor], labels: Tensor, classes: Tensor) -> Tensor:
        """(N, T), not yet standardised."""
        readings: dict[str, Reading] = {}
        columns = []
        for each in self.views:
            values = (
                torch.cat([readings[name].inside for name in self.joined], 1)
                if each.name == JOINT
                else views[each.name]
            )
            readings[each.name] = each.read(values, labels, classes)
            columns += each(readings[each.name])
        return torch.stack(columns, 1)

    def parts(self, terms: Tensor) -> Tensor:
        """(N, V): each view's part of the sum, from the terms as they stand in it."""
        parts = linear(terms, self.weights_by_view, self._buffers.get("offsets"))
        return parts * (1 - self.is_costly * ~self.in_doubt(parts)[:, None]) if self.asks_in_doubt else parts

    def in_doubt(self, parts: Tensor) -> Tensor:
        return dot(parts, 1 - self.is_costly) <= self.doubt_below

    def forward(self, views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """(N, V): each view's part of the sum."""
        classes = self.classes.index_select(0, labels)
        terms = self.raw_terms(views, labels, classes)
        if self.standardiser is not None:
            terms = log_tail(self.standardiser(terms, classes, views.get(SIZE)))
        return self.parts(terms)
