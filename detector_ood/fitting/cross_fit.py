"""Fitting a sum of terms, and scoring familiar boxes by terms that have not seen them, for calibration."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from detector_ood.core.boxes import Boxes, folds_by_image
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import JOINT, SIZE
from detector_ood.fitting.weights import learn_weights
from detector_ood.score.standardiser import Standardiser, log_tail
from detector_ood.score.sum import TermSum
from detector_ood.terms.parts.term import Familiar, Setting

_FOLDS, _ENOUGH_HELD_OUT = 5, 20_000
_CLASS_GROUPS = 4
_MIN_LEFT_IN, _MAX_LEFT_OUT = 10, 2000
_STIFFNESS = 0.1  # how firmly left-out classes are held to the recipe's weights

Weights = Mapping[str, Mapping[str, float]]  # by view and term


class Fit(NamedTuple):
    term_sum: TermSum
    held_out: Tensor  # a mask of the boxes
    scores: Tensor  # theirs


class CrossFit:
    """Each box is scored by terms that have not seen its image, and the final terms see all.

    With boxes in plenty, or a single flow, one fold serves, and its terms are the final ones: a plain split.
    """

    def __init__(self, boxes: Boxes, stand_ins: Boxes, prior: Weights, recipe: Recipe, setting: Setting) -> None:
        self.boxes, self.stand_ins, self.prior, self.recipe, self.setting = boxes, stand_ins, prior, recipe, setting
        self.standardiser = Standardiser()

    def fit(self, trusted: Tensor) -> Fit:
        """The terms learn from the boxes of the mask `trusted`. The others are only scored."""
        boxes, (folds, fold_count) = self.boxes, self._folds()
        raw = torch.empty(len(boxes), sum(map(len, self.prior.values())))
        for fold in trange(fold_count, desc="Cross-fitting", unit="fold", leave=False, disable=None):
            final, _ = self._terms(trusted & (folds != fold), self.prior, withheld=boxes[folds == fold])
            raw[folds == fold] = self._raw(final, boxes[folds == fold])
        held = folds < fold_count
        if not self.recipe.has_terms:
            final.keep(classes=self.setting.classes, weights=torch.ones(1))
            return Fit(final, held, raw[held, 0])

        classes, sizes = self.setting.classes[boxes.labels], boxes.views.get(SIZE)
        scaled_on = held & trusted
        self.standardiser.fit(
            raw[scaled_on], classes[scaled_on], None if sizes is None else sizes[scaled_on], self.setting.class_count
        )
        self.standardiser.offsets += self.recipe.credit * self.standardiser.deviations
        familiar = log_tail(self.standardiser(raw, classes, sizes))[held]
        # Without a fallback, a label that is not covered is judged as familiar boxes are when their class is withheld.
        classless = self._standard(final, boxes[folds == fold_count - 1], withhold_classes=True)
        self.standardiser.offsets[-1] += (classless.mean(0) + self.recipe.credit) * self.standardiser.deviations
        if fold_count > 1:
            final, _ = self._terms(trusted, self.prior)
        weights = self._weights(familiar, trusted)
        final.standardiser = self.standardiser
        return Fit(final, held, weigh(final, self.setting, weights, familiar, self.recipe.doubt))

    def _folds(self) -> tuple[Tensor, int]:
        """Each box's fold, and how many of the folds are held out in turn."""
        if not self.recipe.has_terms:
            return folds_by_image(self.boxes, 4, self.setting.seed), 1
        folds = folds_by_image(self.boxes, _FOLDS, self.setting.seed)
        count = int(folds.max()) + 1
        return folds, min(count, -(-count * _ENOUGH_HELD_OUT // len(self.boxes)))

    def _weights(self, familiar: Tensor, trusted: Tensor) -> Tensor:
        weights = flat(self.prior) / flat(self.prior).sum()
        learnt = {view: each for view, each in self.prior.items() if view in self.recipe.learn and view != JOINT}
        columns = self._columns(learnt)
        if columns.sum() > 1 and (left_out := list(self._left_out_classes(learnt, trusted))):
            weights[columns] = learn_weights(familiar[:, columns], torch.cat(left_out), weights[columns], _STIFFNESS)
        return weights

    def _columns(self, views: Mapping[str, object]) -> Tensor:
        return torch.tensor([view in views for view, names in self.prior.items() for _ in names])

    def _terms(self, rows: Tensor, weights: Weights, withheld: Boxes | None = None) -> tuple[TermSum, Familiar]:
        """The terms fitted on some rows, and what those of the first view were fitted on."""
        fitted, stand_ins = TermSum(weights, self.recipe, self.recipe.has_terms), self.stand_ins
        if withheld:
            stand_ins = stand_ins[~torch.isin(stand_ins.group_ids, withheld.group_ids)]
        return fitted, fitted.fit_terms(self.boxes[rows], stand_ins, self.setting)

    def _raw(self, terms: TermSum, boxes: Boxes, withhold_classes: bool = False) -> Tensor:
        return raw_terms(terms, boxes, self._classes(withhold_classes))

    def _classes(self, withheld: bool) -> Tensor:
        return torch.full_like(self.setting.classes, self.setting.class_count) if withheld else self.setting.classes

    def _standard(self, terms: TermSum, boxes: Boxes, withhold_classes: bool = False) -> Tensor:
        """The standardised terms of the views that `terms` has."""
        columns = self._columns(terms.terms)
        raw = torch.zeros(len(boxes), len(columns))
        raw[:, columns] = self._raw(terms, boxes, withhold_classes)
        return self.standardiser(raw, self._classes(withhold_classes)[boxes.labels], boxes.views.get(SIZE))[:, columns]

    def _left_out_classes(self, weights: Weights, trusted: Tensor) -> Iterator[Tensor]:
        """Some classes' boxes, under the nearest other label, by terms that never saw them."""
        classes = self.setting.classes[self.boxes.labels]
        for group in range(min(_CLASS_GROUPS, self.setting.class_count)):
            is_left_out = classes % _CLASS_GROUPS == group
            if (kept := trusted & ~is_left_out).sum() < _MIN_LEFT_IN:
                continue
            (terms, seen), rows = self._terms(kept, weights), is_left_out.nonzero()[:, 0]
            left_out, first = self.boxes[rows[:: len(rows) // _MAX_LEFT_OUT + 1]], terms.views[0]
            if first.subspace is not None:
                inside, _ = first.subspace(left_out.views[first.name])
                labels, scale = self.boxes.labels[kept].unique(), seen.spread.variances[:-1].rsqrt()
                nearest = torch.cdist(inside * scale, seen.spread.means[self.setting.classes[labels]] * scale).argmin(1)
                yield log_tail(self._standard(terms, replace(left_out, labels=labels[nearest])))


def fit_class_free(boxes: Boxes, prior: Weights, recipe: Recipe, setting: Setting) -> Fit:
    """A sum of terms that are told of no class, so that every box is held out from it."""
    setting = replace(setting, classes=torch.zeros_like(setting.classes))
    term_sum = TermSum(prior, recipe, standardised=False)
    term_sum.fit_terms(boxes, boxes[:0], setting)
    scores = weigh(term_sum, setting, flat(prior), raw_terms(term_sum, boxes, setting.classes), recipe.doubt)
    return Fit(term_sum, torch.ones(len(boxes), dtype=torch.bool), scores)


def flat(weights: Weights) -> Tensor:
    return torch.tensor([float(weight) for each in weights.values() for weight in each.values()])


def raw_terms(terms: TermSum, boxes: Boxes, classes: Tensor) -> Tensor:
    parts = map(boxes.__getitem__, torch.arange(len(boxes)).split(4096))
    return torch.cat([terms.raw_terms(part.views, part.labels, classes[part.labels]) for part in parts])


def weigh(term_sum: TermSum, setting: Setting, weights: Tensor, familiar: Tensor, doubt: float) -> Tensor:
    """Give the sum its weights, and the line that leaves that share of the boxes in doubt. Returns their sums."""
    term_sum.keep(classes=setting.classes, weights=weights)
    if term_sum.asks_in_doubt:
        plain = familiar @ term_sum.weights_by_view.T @ (1 - term_sum.is_costly)
        term_sum.keep(doubt_below=plain.nanquantile(doubt))
    return term_sum.parts(familiar).sum(1)
