"""Fitting a recipe's density, and scoring familiar boxes that it has not seen, for calibration."""

from collections.abc import Mapping, Sequence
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
_FLOW_BOXES = (300, 1000)  # a flow's weight rises from nothing to full between these; below, it would overfit
_CLASS_PRIOR_BOXES = 3.0  # how far a rare class's offsets are drawn towards the overall ones
_STIFFNESS = 0.3

Terms = Mapping[str, Sequence[str]]


class Fitted(NamedTuple):
    density: Density
    held_out_scores: Tensor
    held_out_labels: Tensor


def fit_density(boxes: Boxes, label_count: int, recipe: Recipe, seed: int, unknowns: Boxes | None) -> Fitted:
    folds = folds_by_image(boxes, FOLDS, seed)
    if "size" in recipe.views:
        return _fit_terms(boxes, folds, label_count, recipe, seed, unknowns)
    if recipe.view not in boxes.views:
        raise OODError(f"The recipe {recipe.name!r} reads the view {recipe.view!r}, but there is only {listing(boxes.views)}.")
    train, held = boxes[folds != 0], boxes[folds == 0]
    flow = fit_early_stopped(train.views[recipe.view], train, recipe, seed, "Fitting")
    scores = torch.cat([flow.score(part) for part in held.views[recipe.view].split(8192)])
    return Fitted(FlowDensity(recipe.view, flow), scores, held.labels)


def _prior_weights(boxes: Boxes, recipe: Recipe) -> dict[str, dict[str, float]]:
    """The recipe's terms for the views at hand, less those that these boxes cannot support."""
    few, plenty = _FLOW_BOXES
    factors = {"flow": min(max((len(boxes) - few) / (plenty - few), 0), 1), "contrast": len(boxes.labels.unique()) > 1}
    weights = {
        view: {term: scaled for term, weight in terms.items() if (scaled := weight * factors.get(term, 1))}
        for view, terms in recipe.terms.items()
        if view in boxes.views
    }
    if "encoder" in recipe.views and "encoder" not in weights or not any(weights.values()):
        raise OODError(
            f"The recipe {recipe.name!r} reads the views {listing(recipe.views)}, but there is only "
            f"{listing(boxes.views)}. Extract with that recipe's views (--encoder), or choose another recipe."
        )
    return {view: terms for view, terms in weights.items() if terms}  # type: ignore[misc]


def _fit_terms(boxes: Boxes, folds: Tensor, label_count: int, recipe: Recipe, seed: int, unknowns: Boxes | None) -> Fitted:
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

    # Left-out classes stand in for unknowns. They mislead for views that the detector was trained to keep apart.
    learnt = {view: [term for term in terms[view] if term != "flow"] for view in recipe.learn if view in terms}
    columns = torch.tensor([term in learnt.get(view, ()) for view in terms for term in terms[view]])
    if class_count > 1 and columns.sum() > 1:
        groups, stand_ins = boxes.labels % min(class_count, FOLDS), []
        for group in groups.unique():
            others, left_out = fit(groups != group, learnt), boxes[(groups == group).nonzero()[:2000, 0]]
            left_out = replace(left_out, labels=_likeliest_class(others, left_out, boxes.labels[groups != group].unique()))
            full = torch.zeros(len(left_out), len(columns))
            full[:, columns] = _raw_terms(others, {view: learnt[view] for view in terms if view in learnt}, left_out)
            stand_ins.append(log_tail(standardiser(full, left_out.labels, left_out.views.get("size")))[:, columns])
        weights[columns] = learn_weights(familiar[:, columns], torch.cat(stand_ins), weights[columns], _STIFFNESS)
    if unknowns:
        unknowns = replace(unknowns, labels=classes[unknowns.labels.clamp(max=label_count)])
        examples = standardiser(_raw_terms(models, terms, unknowns), unknowns.labels, unknowns.views.get("size"))
        weights = learn_weights(familiar, log_tail(examples), weights, stiffness=1 / len(unknowns))
    return Fitted(TermDensity(terms, models, classes, standardiser, weights), familiar @ weights, labels[scored])


def _raw_terms(models: Mapping[str, ViewModel], terms: Terms, boxes: Boxes) -> Tensor:
    compiled, parts = compile_terms(models, terms), map(boxes.__getitem__, torch.arange(len(boxes)).split(4096))
    return torch.cat([compiled(part.views, part.labels) for part in parts])


def _likeliest_class(models: Mapping[str, ViewModel], boxes: Boxes, candidates: Tensor) -> Tensor:
    """The label that a detector which did not know the boxes' class might give them."""
    view, model = next(iter(models.items()))
    return candidates[model.distances(view, boxes.views[view])[:, candidates].argmin(1)]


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
