"""From checked boxes to a checkpoint."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError, listing
from detector_ood.core.inputs import checked_views
from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import Source, evidence, from_source, needs_encoder
from detector_ood.fitting.cross_fit import CrossFit, Weights
from detector_ood.score.calibration import Calibration
from detector_ood.score.checkpoint import MAX_SEEN_IMAGES, Checkpoint
from detector_ood.score.info import HeadInfo
from detector_ood.score.score import LOWEST, Score
from detector_ood.terms import term_class

log = logging.getLogger(__name__)
MIN_BOXES = 20


def check_terms(recipe: Recipe) -> None:
    for terms in recipe.terms.values():
        for name in terms:
            term_class(name)


def fit_checkpoint(
    boxes: Boxes,
    recipe: Recipe,
    seed: int,
    class_names: Sequence[str] | None,
    unknowns: Boxes | None,
    detector: DetectorInfo | None = None,
) -> Checkpoint:
    if len(boxes) < MIN_BOXES:
        raise OODError(
            f"Too few boxes to fit on: {len(boxes)}, where at least {MIN_BOXES} are needed, and 20 a class are better. "
            "Only detections on a labelled object of their own class count. Add images, and check the class names."
        )
    if boxes.one_image_dominates:
        log.warning(
            "Most boxes come from one image, so other images will get more false alarms. Add some, or calibrate."
        )
    names = list(class_names or map(str, range(int(boxes.labels.max()) + 1)))
    if boxes.labels.max() >= len(names):
        raise OODError(f"The label {int(boxes.labels.max())} has no name among the {len(names)} class names.")
    recipe = _for_views_at_hand(recipe, boxes)
    prior = _supported_terms(recipe, boxes)
    read = [name for name in recipe.views if name in boxes.views and (name in prior or not evidence([name]))]
    sizes = {name: boxes.views[name].shape[1] for name in read}
    if unknowns is not None:
        if not len(unknowns) or not recipe.has_terms:
            raise OODError(
                "The examples of unknowns cannot be used: they gave no box, or the recipe has no weights to set."
            )
        checked_views(unknowns.views, unknowns.labels, sizes)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        term_sum, (scores, labels) = CrossFit(boxes, len(names), prior, recipe, seed).fit(unknowns)
        calibration = Calibration().fit(scores.nan_to_num(LOWEST, LOWEST, LOWEST), labels, len(names))
    images, counts = boxes.images.unique(), boxes.labels.bincount(minlength=len(names)).tolist()
    info = HeadInfo(recipe, names, counts, len(images), sizes, detector)
    if info.uncovered_classes:
        log.warning(
            "The fit had no box of %s. Such boxes are compared with familiar boxes of any class, which is less sharp.",
            listing(info.uncovered_classes, 20),
        )
    seen = torch.cat([images, unknowns.images]).unique() if unknowns else images
    seen = seen[:MAX_SEEN_IMAGES] if detector else seen[:0]  # without a detector, ids are not hashes of files
    return Checkpoint(info, Score(term_sum, calibration), seen, seen[:0])


def _for_views_at_hand(recipe: Recipe, boxes: Boxes) -> Recipe:
    """A lone view gets all of the recipe's terms. If the recipe names none of the views, each of them does."""
    named = [name for name in recipe.weights if name in boxes.views]
    if not recipe.has_terms or len(named) > 1 or needs_encoder(recipe.views):
        return recipe
    all_terms: Any = sum(map(Counter, recipe.terms.values()), Counter())
    return replace(recipe, terms={name: dict(all_terms) for name in named or evidence(boxes.views)})


def _supported_terms(recipe: Recipe, boxes: Boxes) -> Weights:
    """The recipe's terms for the views at hand, as far as these boxes can support them."""
    weights: dict[str, dict[str, float]] = {}
    for view in (view for view in recipe.weights if view in boxes.views):
        for term, weight in recipe.weights[view].items():
            if name := term_class(term).substitute(term, len(boxes), len(boxes.labels.unique())):
                own = weights.setdefault(view, {})
                own[name] = own.get(name, 0) + weight
    if not weights or not weights.keys() >= set(from_source(Source.PICTURE, recipe.views)):
        raise OODError(
            f"The recipe {recipe.name!r} reads the views {listing(recipe.views)}, but there is only "
            f"{listing(boxes.views)}. Extract with that recipe's views (--recipe), or choose another recipe."
        )
    return weights
