"""From checked boxes to a head."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from detector_ood.errors import OODError, listing
from detector_ood.files import StrPath
from detector_ood.fitting.boxes import Boxes
from detector_ood.fitting.density import fit_density
from detector_ood.head.checkpoint import Checkpoint
from detector_ood.head.engine import LOWEST
from detector_ood.head.head import MAX_SEEN_IMAGES, OODHead, fit_calibration
from detector_ood.head.info import HeadInfo
from detector_ood.head.inputs import checked_views
from detector_ood.recipe import Recipe, load_recipe
from detector_ood.records.records import DetectorInfo

log = logging.getLogger(__name__)
MIN_BOXES = 20


def fit_head(
    boxes: Boxes,
    recipe: StrPath | Recipe,
    seed: int,
    class_names: Sequence[str] | None,
    unknowns: Boxes | None,
    detector: DetectorInfo | None = None,
) -> OODHead:
    recipe = load_recipe(recipe)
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
    recipe = _for_views_at_hand(recipe, boxes.views)
    sizes = {name: boxes.views[name].shape[1] for name in recipe.views if name in boxes.views}
    if unknowns is not None:
        if not len(unknowns) or not recipe.has_terms:
            raise OODError(
                "The examples of unknowns cannot be used: they gave no box, or the recipe has no weights to set."
            )
        checked_views(unknowns.views, unknowns.labels, sizes)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        density, scores, labels = fit_density(boxes, len(names), recipe, seed, unknowns)
        calibration = fit_calibration(scores.nan_to_num(LOWEST, LOWEST, LOWEST), labels, len(names))
    sizes = {name: size for name, size in sizes.items() if name in (*density.view_weights, "size")}
    images, counts = boxes.images.unique(), boxes.labels.bincount(minlength=len(names)).tolist()
    seen = torch.cat([images, unknowns.images if unknowns else images]).unique()[: MAX_SEEN_IMAGES if detector else 0]
    head = OODHead(
        Checkpoint(HeadInfo(recipe, names, counts, len(images), sizes, detector), density, calibration, seen, seen[:0])
    )
    if head.uncovered_classes:
        log.warning(
            "The fit had no box of %s. Such boxes are compared with familiar boxes of any class, which is less sharp.",
            listing(head.uncovered_classes, 20),
        )
    return head


def _for_views_at_hand(recipe: Recipe, views: Collection[str]) -> Recipe:
    """A lone view gets all of the recipe's terms. If the recipe names none of the views, each of them does."""
    named = [name for name in recipe.views if name in views and name != "size"]
    if not recipe.has_terms or len(named) > 1 or "encoder" in recipe.views:
        return recipe
    all_terms: Any = sum(map(Counter, recipe.terms.values()), Counter())
    return replace(recipe, terms={name: dict(all_terms) for name in named or views if name != "size"})
