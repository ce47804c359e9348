"""Fitting a sum of terms, and scoring familiar boxes by terms that have not seen them, for calibration."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from detector_ood.core.boxes import Boxes, folds_by_image
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import SIZE
from detector_ood.fitting.weights import learn_weights
from detector_ood.score.standardiser import Standardiser, log_tail
from detector_ood.score.sum import TermSum
from detector_ood.terms.parts.term import Familiar

_FEW_BOXES, _ENOUGH_HELD_OUT = 5000, 20_000
_CLASS_GROUPS = 4
_MIN_LEFT_IN, _MAX_LEFT_OUT = 10, 2000
_STIFFNESS = 0.1  # how firmly stand-ins are held to the recipe's weights

Weights = Mapping[str, Mapping[str, float]]  # by view and term


class HeldOut(NamedTuple):
    scores: Tensor
    labels: Tensor


class CrossFit:
    """Each box is scored by terms that have not seen its image, and the final terms see all.

    With boxes in plenty, or a single flow, one fold serves, and its terms are the final ones: a plain split.
    """

    def __init__(self, boxes: Boxes, label_count: int, prior: Weights, recipe: Recipe, seed: int) -> None:
        self.prior, self.recipe, self.seed, self.labels = prior, recipe, seed, boxes.labels
        covered = boxes.labels.unique()
        self.class_count = len(covered)
        self.classes = torch.full((label_count + 1,), len(covered)).index_put((covered,), torch.arange(len(covered)))
        self.boxes = self._with_classes(boxes)
        self.standardiser = Standardiser()

    def fit(self, unknowns: Boxes | None) -> tuple[TermSum, HeldOut]:
        boxes, (folds, fold_count) = self.boxes, self._folds()
        raw = torch.empty(len(boxes), sum(map(len, self.prior.values())))
        for fold in trange(fold_count, desc="Cross-fitting", unit="fold", leave=False, disable=None):
            final, _ = self._terms(folds != fold, self.prior)
            raw[folds == fold] = _raw_terms(final, boxes[folds == fold])
        held = folds < fold_count
        raw, classes, sizes = raw[held], boxes.labels[held], boxes.views[SIZE][held] if SIZE in boxes.views else None
        if not self.recipe.has_terms:
            final.keep(classes=self.classes, weights=torch.ones(1))
            return final, HeldOut(raw[:, 0], self.labels[held])

        self.standardiser.fit(raw, classes, sizes, self.class_count)
        familiar = log_tail(self.standardiser(raw, classes, sizes))
        # A label that the fit did not cover is judged as familiar boxes are when their class is withheld.
        last = boxes[folds == fold_count - 1]
        classless = replace(last, labels=torch.full_like(last.labels, self.class_count))
        self.standardiser.offsets[-1] += self._standard(final, classless).mean(0) * self.standardiser.deviations
        if fold_count > 1:
            final, _ = self._terms(folds >= 0, self.prior)
        weights = self._weights(familiar)
        if unknowns:
            examples = log_tail(self._standard(final, self._with_classes(unknowns)))
            weights = learn_weights(familiar, examples, weights, stiffness=1 / len(unknowns))
        final.standardiser = self.standardiser
        final.keep(classes=self.classes, weights=weights)
        return final, HeldOut(familiar @ weights, self.labels[held])

    def _folds(self) -> tuple[Tensor, int]:
        """Each box's fold, and how many of the folds are held out in turn."""
        if not self.recipe.has_terms:
            return folds_by_image(replace(self.boxes, labels=self.labels), 4, self.seed), 1
        # The final terms see more boxes than a fold's, which lowers the false-alarm rate. Small folds keep that small.
        folds = folds_by_image(self.boxes, 4 if len(self.boxes) > _FEW_BOXES else 10, self.seed)
        count = int(folds.max()) + 1
        return folds, min(count, -(-count * _ENOUGH_HELD_OUT // len(self.boxes)))

    def _weights(self, familiar: Tensor) -> Tensor:
        weights = torch.tensor([float(weight) for each in self.prior.values() for weight in each.values()])
        weights /= weights.sum()
        learnt = self._columns({view: self.prior[view] for view in self.recipe.learn if view in self.prior})
        if learnt.sum() > 1 and (stand_ins := list(self._left_out_classes())):
            weights[learnt] = learn_weights(familiar[:, learnt], torch.cat(stand_ins), weights[learnt], _STIFFNESS)
        return weights

    def _with_classes(self, boxes: Boxes) -> Boxes:
        return replace(boxes, labels=self.classes[boxes.labels.clamp(max=len(self.classes) - 1)])

    def _columns(self, views: Mapping[str, object]) -> Tensor:
        return torch.tensor([view in views for view, names in self.prior.items() for _ in names])

    def _terms(self, rows: Tensor, weights: Weights) -> tuple[TermSum, Familiar]:
        """The terms fitted on some rows, and what those of the first view were fitted on."""
        fitted, seen = TermSum({view: list(each) for view, each in weights.items()}, self.recipe), []
        for each in fitted.views:
            boxes = replace(self.boxes, views={each.name: self.boxes.views[each.name]})[rows]
            seen.append(each.fit(boxes, self.class_count, self.seed))
        return fitted, seen[0]

    def _standard(self, terms: TermSum, boxes: Boxes) -> Tensor:
        """The standardised terms of the views that `terms` has."""
        columns = self._columns(terms.terms)
        raw = torch.zeros(len(boxes), len(columns))
        raw[:, columns] = _raw_terms(terms, boxes)
        return self.standardiser(raw, boxes.labels, boxes.views.get(SIZE))[:, columns]

    def _left_out_classes(self) -> Iterator[Tensor]:
        """Stand-ins for unknowns: some classes' boxes, under the nearest other label, by terms that never saw them."""
        labels = self.boxes.labels
        learnt = {view: each for view, each in self.prior.items() if view in self.recipe.learn}
        for group in range(min(_CLASS_GROUPS, self.class_count)):
            if (kept := labels % _CLASS_GROUPS != group).sum() >= _MIN_LEFT_IN:
                (terms, seen), rows = self._terms(kept, learnt), (~kept).nonzero()[:, 0]
                left_out, first = self.boxes[rows[:: len(rows) // _MAX_LEFT_OUT + 1]], terms.views[0]
                inside, scale = first.read(left_out.views[first.name], left_out.labels).inside, seen.spread.variances
                candidates, scale = labels[kept].unique(), scale[:-1].rsqrt()
                nearest = torch.cdist(inside * scale, seen.spread.means[candidates] * scale).argmin(1)
                yield log_tail(self._standard(terms, replace(left_out, labels=candidates[nearest])))


def _raw_terms(terms: TermSum, boxes: Boxes) -> Tensor:
    parts = map(boxes.__getitem__, torch.arange(len(boxes)).split(4096))
    return torch.cat([terms.raw_terms(part.views, part.labels) for part in parts])
