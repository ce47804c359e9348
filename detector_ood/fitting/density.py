"""Fitting a recipe's density, and scoring familiar boxes that it has not seen, for calibration."""

from typing import NamedTuple

import torch
from torch import Tensor

from detector_ood.errors import OODError, listing
from detector_ood.fitting.boxes import Boxes, folds_by_image
from detector_ood.fitting.terms import TermFit
from detector_ood.fitting.view import fit_early_stopped
from detector_ood.head.density import Density, FlowDensity
from detector_ood.recipe import Recipe


class Fitted(NamedTuple):
    density: Density
    held_out_scores: Tensor
    held_out_labels: Tensor


def fit_density(boxes: Boxes, label_count: int, recipe: Recipe, seed: int, unknowns: Boxes | None) -> Fitted:
    if recipe.has_terms:
        fit = TermFit(boxes, label_count, recipe, seed)
        density = fit.density(unknowns)
        return Fitted(density, fit.familiar @ density.weights, boxes.labels[fit.held_out])
    if recipe.view not in boxes.views:
        raise OODError(
            f"The recipe {recipe.name!r} reads the view {recipe.view!r}, but there is only {listing(boxes.views)}."
        )
    folds = folds_by_image(boxes, 4, seed)
    train, held = boxes[folds != 0], boxes[folds == 0]
    flow = fit_early_stopped(train.views[recipe.view], train, recipe, seed, "Fitting")
    scores = torch.cat([flow.score(part) for part in held.views[recipe.view].split(8192)])
    return Fitted(FlowDensity(recipe.view, flow), scores, held.labels)
