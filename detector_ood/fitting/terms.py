"""Fitting a weighted sum of terms: the views' models, the terms' scale, and their weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from tqdm import trange

from detector_ood.errors import OODError, listing
from detector_ood.fitting.boxes import Boxes, folds_by_image
from detector_ood.fitting.view import fit_view
from detector_ood.fitting.weights import learn_weights
from detector_ood.head.density import Standardiser, TermDensity, compile_terms, log_tail, size_powers
from detector_ood.head.terms import ViewModel
from detector_ood.recipe import Recipe

_FEW_BOXES, _ENOUGH_HELD_OUT = 5000, 20_000
_CLASS_GROUPS = 4
_MIN_FLOW_BOXES = 500  # with fewer, too few are held out to tell when a flow overfits
_MIN_LEFT_IN, _MAX_LEFT_OUT = 10, 2000
_CLASS_PRIOR_BOXES = 3.0  # how far a rare class's offsets are drawn towards the overall ones
_STIFFNESS = 0.1  # how firmly stand-ins are held to the recipe's weights

Terms = Mapping[str, Sequence[str]]
Models = Mapping[str, ViewModel]


class TermFit:
    """Each box is scored by models that have not seen its image, and the final models see all.

    With boxes in plenty one fold is enough, and its models are the final ones: a plain split.
    """

    def __init__(self, boxes: Boxes, label_count: int, recipe: Recipe, seed: int) -> None:
        self.recipe, self.seed = recipe, seed
        self.prior = _prior_weights(boxes, recipe)
        self.terms = {view: list(each) for view, each in self.prior.items()}
        covered = boxes.labels.unique()
        self.class_count = len(covered)
        self.classes = torch.full((label_count + 1,), len(covered)).index_put((covered,), torch.arange(len(covered)))
        self.boxes = boxes = self._with_class_indices(boxes)

        # The final models see more boxes than a fold's, which lowers the false-alarm rate. Small folds keep that small.
        folds = folds_by_image(boxes, 4 if len(boxes) > _FEW_BOXES else 10, seed)
        parts = int(folds.max()) + 1
        fold_count = min(parts, -(-parts * _ENOUGH_HELD_OUT // len(boxes)))
        self.held_out = folds < fold_count
        raw = torch.empty(len(boxes), sum(map(len, self.terms.values())))
        for fold in trange(fold_count, desc="Cross-fitting", unit="fold", leave=False, disable=None):
            self.models = self._fit(folds != fold, self.terms)
            raw[folds == fold] = _raw_terms(self.models, self.terms, last := boxes[folds == fold])
        raw, classes = raw[self.held_out], boxes.labels[self.held_out]
        sizes = boxes.views["size"][self.held_out] if "size" in boxes.views else None
        self.standardiser = _fit_standardiser(raw, classes, sizes, self.class_count)
        self.familiar = log_tail(self.standardiser(raw, classes, sizes))

        # A label that the fit did not cover is judged as familiar boxes are when their class is withheld.
        classless = replace(last, labels=torch.full_like(last.labels, self.class_count))
        self.standardiser.offsets[-1] += self._standard(self.models, classless).mean(0) * self.standardiser.deviations
        if fold_count > 1:
            self.models = self._fit(folds >= 0, self.terms)

    def density(self, unknowns: Boxes | None) -> TermDensity:
        weights = torch.tensor([weight for each in self.prior.values() for weight in each.values()])
        weights /= weights.sum()
        learnt = self._columns(self.recipe.learn)
        if learnt.sum() > 1 and (stand_ins := list(self._left_out_classes())):
            weights[learnt] = learn_weights(self.familiar[:, learnt], torch.cat(stand_ins), weights[learnt], _STIFFNESS)
        if unknowns:
            examples = log_tail(self._standard(self.models, self._with_class_indices(unknowns)))
            weights = learn_weights(self.familiar, examples, weights, stiffness=1 / len(unknowns))
        return TermDensity(self.terms, self.models, self.classes, self.standardiser, weights)

    def _with_class_indices(self, boxes: Boxes) -> Boxes:
        return replace(boxes, labels=self.classes[boxes.labels.clamp(max=len(self.classes) - 1)])

    def _columns(self, views: Sequence[str] | Models) -> Tensor:
        return torch.tensor([view in views for view, names in self.terms.items() for _ in names])

    def _fit(self, rows: Tensor, terms: Terms) -> Models:
        def one(view: str) -> ViewModel:
            boxes = replace(self.boxes, views={view: self.boxes.views[view]})[rows]
            return fit_view(view, boxes, self.class_count, terms[view], self.recipe, self.seed)

        return {view: one(view) for view in terms}

    def _standard(self, models: Models, boxes: Boxes) -> Tensor:
        """The standardised terms of the views that `models` has."""
        columns = self._columns(models)
        raw = torch.zeros(len(boxes), len(columns))
        raw[:, columns] = _raw_terms(models, {view: self.terms[view] for view in models}, boxes)
        return self.standardiser(raw, boxes.labels, boxes.views.get("size"))[:, columns]

    def _left_out_classes(self) -> Iterator[Tensor]:
        """Stand-ins for unknowns: some classes' boxes, under the nearest other label, by models that never saw them."""
        labels, terms = (
            self.boxes.labels,
            {view: each for view, each in self.terms.items() if view in self.recipe.learn},
        )
        for group in range(min(_CLASS_GROUPS, self.class_count)):
            if (kept := labels % _CLASS_GROUPS != group).sum() >= _MIN_LEFT_IN:
                models, rows, candidates = self._fit(kept, terms), (~kept).nonzero()[:, 0], labels[kept].unique()
                left_out, view = self.boxes[rows[:: len(rows) // _MAX_LEFT_OUT + 1]], next(iter(terms))
                nearest = models[view].distances(view, left_out.views[view])[:, candidates].argmin(1)
                yield log_tail(self._standard(models, replace(left_out, labels=candidates[nearest])))


def _prior_weights(boxes: Boxes, recipe: Recipe) -> dict[str, dict[str, float]]:
    """The recipe's terms for the views at hand, less those that these boxes cannot support."""
    weights: dict[str, dict[str, float]] = {}
    for view in (view for view in recipe.terms if view in boxes.views):
        for term, weight in recipe.terms[view].items():
            if weight and (term != "contrast" or len(boxes.labels.unique()) > 1):
                name = "gaussian" if term == "flow" and len(boxes) < _MIN_FLOW_BOXES else term
                weights.setdefault(view, {})[name] = weights.get(view, {}).get(name, 0) + weight
    if not weights or ("encoder" in recipe.views and "encoder" not in weights):
        raise OODError(
            f"The recipe {recipe.name!r} reads the views {listing(recipe.views)}, but there is only "
            f"{listing(boxes.views)}. Extract with that recipe's views (--recipe), or choose another recipe."
        )
    return weights


def _raw_terms(models: Models, terms: Terms, boxes: Boxes) -> Tensor:
    compiled, parts = compile_terms(models, terms), map(boxes.__getitem__, torch.arange(len(boxes)).split(4096))
    return torch.cat([compiled(part.views, part.labels) for part in parts])


def _fit_standardiser(raw: Tensor, classes: Tensor, sizes: Tensor | None, class_count: int) -> Standardiser:
    """A ridge regression of each term on class and size: a small box averages fewer cells, so it lies further out."""
    sizes = torch.zeros(len(raw), 1) if sizes is None else sizes
    size_scale = torch.stack([sizes.mean(), sizes.std().clamp(min=1e-3)])
    predictors = torch.cat([one_hot(classes, class_count + 1), size_powers(sizes, size_scale)], 1).double()
    centre, overall = predictors.mean(0), raw.double().mean(0)
    predictors -= centre
    penalty = _CLASS_PRIOR_BOXES * torch.eye(predictors.shape[1])
    slopes = torch.linalg.solve(predictors.T @ predictors + penalty, predictors.T @ (raw - overall))
    deviations = (raw - overall - predictors @ slopes).std(0).clamp(min=1e-4)
    offsets = slopes[:-2] + overall - centre @ slopes
    return Standardiser(offsets.float(), size_scale, slopes[-2:].T.float().contiguous(), deviations.float())
