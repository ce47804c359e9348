"""Fitting a recipe's density, and scoring familiar boxes that it has not seen, for calibration."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from detector_ood.errors import OODError, listing
from detector_ood.fitting.boxes import Boxes, folds_by_image
from detector_ood.fitting.view import fit_early_stopped, fit_view
from detector_ood.fitting.weights import learn_weights
from detector_ood.head.density import Density, FlowDensity, Standardiser, TermDensity, compile_terms, log_tail
from detector_ood.head.terms import ViewModel
from detector_ood.recipe import Recipe

FOLDS = 4
_ENOUGH_HELD_OUT = 20_000
_MIN_FLOW_BOXES = 500  # with fewer, too few are held out to tell when a flow overfits
_CLASS_PRIOR_BOXES = 3.0  # how far a rare class's offsets are drawn towards the overall ones
_MIN_LEFT_IN = 10
_STIFFNESS = 0.1

Terms = Mapping[str, Sequence[str]]
Models = Mapping[str, ViewModel]


class Fitted(NamedTuple):
    density: Density
    held_out_scores: Tensor
    held_out_labels: Tensor


def fit_density(boxes: Boxes, label_count: int, recipe: Recipe, seed: int, unknowns: Boxes | None) -> Fitted:
    folds = folds_by_image(boxes, FOLDS, seed)
    if "size" in recipe.views:
        return _fit_terms(boxes, folds, label_count, recipe, seed, unknowns)
    if recipe.view not in boxes.views:
        raise OODError(
            f"The recipe {recipe.name!r} reads the view {recipe.view!r}, but there is only {listing(boxes.views)}."
        )
    train, held = boxes[folds != 0], boxes[folds == 0]
    flow = fit_early_stopped(train.views[recipe.view], train, recipe, seed, "Fitting")
    scores = torch.cat([flow.score(part) for part in held.views[recipe.view].split(8192)])
    return Fitted(FlowDensity(recipe.view, flow), scores, held.labels)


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


def _fit_terms(
    boxes: Boxes, folds: Tensor, label_count: int, recipe: Recipe, seed: int, unknowns: Boxes | None
) -> Fitted:
    prior = _prior_weights(boxes, recipe)
    terms = {view: list(each) for view, each in prior.items()}
    covered, labels = boxes.labels.unique(), boxes.labels
    class_count = len(covered)
    classes = torch.full((label_count + 1,), class_count).index_put((covered,), torch.arange(class_count))
    boxes = replace(boxes, labels=classes[labels])

    def fit(rows: Tensor, terms: Terms = terms) -> dict[str, ViewModel]:
        parts = {view: replace(boxes, views={view: boxes.views[view]})[rows] for view in terms}
        return {view: fit_view(view, parts[view], class_count, names, recipe, seed) for view, names in terms.items()}

    # Each box is scored by models that have not seen its image. With boxes in plenty, one fold is enough.
    scored, raw = torch.zeros(len(boxes), dtype=torch.bool), torch.empty(len(boxes), sum(map(len, terms.values())))
    for fold in range(FOLDS):
        if scored.sum() < _ENOUGH_HELD_OUT:
            rows = folds == fold
            models = fit(~rows)
            raw[rows], scored = _raw_terms(models, terms, boxes[rows]), scored | rows
    if scored.sum() > 1.5 * rows.sum():
        models = fit(torch.ones_like(rows))

    sizes, held_classes = boxes.views["size"][scored] if "size" in boxes.views else None, boxes.labels[scored]
    standardiser = _fit_standardiser(raw[scored], held_classes, sizes, class_count)
    familiar = log_tail(standardiser(raw[scored], held_classes, sizes))
    weights = torch.tensor([weight for each in prior.values() for weight in each.values()])
    weights /= weights.sum()

    learnt = {view: names for view, names in terms.items() if view in recipe.learn}
    columns = torch.tensor([view in learnt for view in terms for _ in terms[view]])
    stand_ins = []
    if columns.sum() > 1:
        for others, left_out in _left_out_classes(boxes, lambda rows: fit(rows, learnt)):
            full = torch.zeros(len(left_out), len(columns))
            full[:, columns] = _raw_terms(others, learnt, left_out)
            stand_ins.append(log_tail(standardiser(full, left_out.labels, left_out.views.get("size")))[:, columns])
    if stand_ins:
        weights[columns] = learn_weights(familiar[:, columns], torch.cat(stand_ins), weights[columns], _STIFFNESS)
    if unknowns:
        unknowns = replace(unknowns, labels=classes[unknowns.labels.clamp(max=label_count)])
        examples = standardiser(_raw_terms(models, terms, unknowns), unknowns.labels, unknowns.views.get("size"))
        weights = learn_weights(familiar, log_tail(examples), weights, stiffness=1 / len(unknowns))
    return Fitted(TermDensity(terms, models, classes, standardiser, weights), familiar @ weights, labels[scored])


def _raw_terms(models: Models, terms: Terms, boxes: Boxes) -> Tensor:
    compiled, parts = compile_terms(models, terms), map(boxes.__getitem__, torch.arange(len(boxes)).split(4096))
    return torch.cat([compiled(part.views, part.labels) for part in parts])


def _left_out_classes(boxes: Boxes, fit: Callable[[Tensor], Models]) -> Iterator[tuple[Models, Boxes]]:
    """Stand-ins for unknowns: models fitted without some classes, and those classes' boxes under the nearest other label."""
    groups = boxes.labels % FOLDS
    for group in groups.unique():
        if (kept := groups != group).sum() >= _MIN_LEFT_IN:
            models, rows = fit(kept), (~kept).nonzero()[:, 0]
            left_out, candidates = boxes[rows[:: len(rows) // 2000 + 1]], boxes.labels[kept].unique()
            view, model = next(iter(models.items()))
            nearest = model.distances(view, left_out.views[view])[:, candidates].argmin(1)
            yield models, replace(left_out, labels=candidates[nearest])


def _fit_standardiser(raw: Tensor, classes: Tensor, sizes: Tensor | None, class_count: int) -> Standardiser:
    """A ridge regression of each term on class and size. Pooling over a small box averages less, so it lies further out."""
    sizes = torch.zeros(len(raw), 1) if sizes is None else sizes
    size_scale = torch.stack([sizes.mean(), sizes.std().clamp(min=1e-3)])
    blank = Standardiser(torch.empty(0), size_scale, torch.empty(0), torch.empty(0))
    predictors = torch.cat([one_hot(classes, class_count + 1), blank.size_powers(sizes)], 1).double()
    centre, overall = predictors.mean(0), raw.double().mean(0)
    predictors -= centre
    penalty = _CLASS_PRIOR_BOXES * torch.eye(predictors.shape[1])
    slopes = torch.linalg.solve(predictors.T @ predictors + penalty, predictors.T @ (raw - overall))
    deviations = (raw - overall - predictors @ slopes).std(0).clamp(min=1e-4)
    offsets = slopes[:-2] + overall - centre @ slopes
    offsets[-1] = overall - centre[-2:] @ slopes[-2:]
    return Standardiser(offsets.float(), size_scale, slopes[-2:].T.float(), deviations.float())
