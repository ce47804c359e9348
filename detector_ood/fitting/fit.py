"""From checked boxes to a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.defaults import DEFAULT_RATE, MIN_CONFIDENCE
from detector_ood.core.errors import OODError, listing
from detector_ood.core.logits import LogitLayout
from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import LOGITS, evidence
from detector_ood.core.vocabulary import Vocabulary
from detector_ood.fitting.calibrate import Scored, calibration, memory_of, note_strays
from detector_ood.fitting.choice import (
    covered_labels,
    for_class_count,
    for_views_at_hand,
    serving_terms,
    without_memory,
)
from detector_ood.fitting.cross_fit import CrossFit, Fit, Weights, fit_class_free
from detector_ood.fitting.relief import fit_relief
from detector_ood.fitting.strays import about_normal, strays
from detector_ood.score.checkpoint import MAX_SEEN_IMAGES, Checkpoint
from detector_ood.score.info import HeadInfo
from detector_ood.score.score import Score
from detector_ood.terms.parts.term import Setting
from detector_ood.terms.word import Word

log = logging.getLogger(__name__)
MIN_BOXES = 20
_EVERY_NTH_TWIN = 3  # calibrates too. With all of them, clean images would get too few alarms.
_DISTRUSTED, _TRIMMING_ROUNDS = 0.2, 2


@dataclass(frozen=True)
class Material:
    """All that a fit learns from."""

    boxes: Boxes  # familiar ones, and their twins in altered images
    class_names: Sequence[str] | None = None
    stand_ins: Boxes | None = None
    detector: DetectorInfo | None = None
    vocabulary: Vocabulary | None = None
    min_confidence: float = MIN_CONFIDENCE


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def fit_checkpoint(material: Material, recipe: Recipe, seed: int) -> Checkpoint:
    boxes, detector = material.boxes, material.detector
    originals = boxes[~boxes.is_twin]
    names = _checked_names(originals, material.class_names)
    setting = Setting(
        classes=torch.zeros(len(names) + 1, dtype=torch.long),
        box_count=len(originals),
        logits=_layout(originals, detector, len(names)),
        vocabulary=material.vocabulary,
        seed=seed,
    )
    recipe = for_views_at_hand(recipe, boxes)
    score, counted, scores = _score(material, recipe, setting)
    read = [name for name in recipe.views if name in boxes.views and (name in score.view_names or not evidence([name]))]
    images, counts = originals.images.unique(), originals.labels.bincount(minlength=len(names)).tolist()
    info = HeadInfo(
        recipe,
        names,
        counts,
        len(images),
        view_sizes={name: boxes.views[name].shape[1] for name in read},
        detector=detector,
        min_confidence=material.min_confidence,
        vocabulary=material.vocabulary.names
        if material.vocabulary and any(isinstance(each, Word) for each in score.modules())
        else [],
    )
    if uncovered := info.classes_outside(score.is_covered.tolist()):
        log.warning(
            "The fit had too few boxes of %s. They are judged less sharply, by what carries over between classes.",
            listing(uncovered, 5),
        )
    seen = images[:MAX_SEEN_IMAGES] if detector else images[:0]  # without a detector, ids are not hashes of files
    return Checkpoint(info, score, seen, seen[:0], memory_of(score, counted, scores))


def _checked_names(boxes: Boxes, class_names: Sequence[str] | None) -> list[str]:
    if len(boxes) < MIN_BOXES:
        raise OODError(
            f"Too few boxes to fit on: {len(boxes)}, where at least {MIN_BOXES} are needed, and 20 a class are better. "
            "Only detections on a labelled object of their own class count. Add images, and check the class names."
        )
    if boxes.one_image_dominates:
        log.warning("Most boxes come from one image or its near-copies, which says little about others. Add some.")
    names = list(class_names or map(str, range(int(boxes.labels.max()) + 1)))
    if boxes.labels.max() >= len(names):
        raise OODError(f"The label {int(boxes.labels.max())} has no name among the {len(names)} class names.")
    return names


def _layout(boxes: Boxes, detector: DetectorInfo | None, label_count: int) -> LogitLayout | None:
    if LOGITS not in boxes.views:
        return None
    if detector and detector.class_columns[1] <= boxes.views[LOGITS].shape[1]:
        return LogitLayout(*detector.class_columns, label_count, detector.activation)
    return LogitLayout.inferred(boxes.views[LOGITS], boxes.labels, label_count)


def _score(material: Material, recipe: Recipe, setting: Setting) -> tuple[Score, Boxes, Tensor]:
    """Also gives the boxes that calibrated it, and their held-out scores."""
    boxes, label_count = material.boxes, len(setting.classes) - 1
    class_free = None
    if fallback_terms := serving_terms(recipe.fallback, boxes, setting):
        class_free = fit_class_free(boxes, fallback_terms, recipe, setting)
    covered = covered_labels(boxes[~boxes.is_twin], label_count, has_fallback=class_free is not None)
    if class_free:
        rows, free = _counted(class_free, boxes)
        if not covered.any():
            return Score(class_free.term_sum, None, calibration(free, free, covered)), boxes[rows], free.scores

    stand_ins = material.stand_ins or boxes[:0]
    boxes, stand_ins = boxes[covered[boxes.labels]], stand_ins[covered[stand_ins.labels]]
    classes = torch.where(covered, covered.cumsum(0) - 1, covered.sum())
    setting = replace(setting, classes=classes, stand_in_count=len(stand_ins))
    prior = for_class_count(serving_terms(recipe.weights, boxes, setting, required_by=recipe), recipe, setting)
    fit = _cross_fit(boxes, stand_ins, prior, recipe, setting)
    relief, relieved = fit_relief(boxes[fit.held_out], fit.scores, prior, recipe.relief * recipe.has_terms)
    # A lone flow has not learnt from the twins, and on a detector's own training images the logits are too sharp.
    every_nth = _EVERY_NTH_TWIN if recipe.has_terms else 1
    rows, own = _counted(fit._replace(scores=relieved), boxes, True, every_nth)
    if class_free is None:
        return Score(fit.term_sum, None, calibration(own, None, covered), relief), boxes[rows], own.scores
    # One scale for both sums, so that log-likelihoods of all classes can be ranked together.
    levels = torch.tensor([DEFAULT_RATE / 2, 0.5])
    (own_low, own_typical), (low, typical) = own.scores.quantile(levels), free.scores.quantile(levels)
    factor = ((own_typical - own_low) / (typical - low).clamp(min=1e-3)).clamp(min=1e-3)
    class_free.term_sum.rescale(factor, offset := own_typical - factor * typical)
    free = Scored(free.scores * factor + offset, free.labels)
    return Score(fit.term_sum, class_free.term_sum, calibration(own, free, covered), relief), boxes[rows], own.scores


def _cross_fit(boxes: Boxes, stand_ins: Boxes, prior: Weights, recipe: Recipe, setting: Setting) -> Fit:
    """Unknowns among unchecked boxes would vouch for each other, so the terms do not learn from the lowest ones."""
    trusted = torch.ones(len(boxes), dtype=torch.bool) if recipe.has_terms else ~boxes.is_twin
    if not boxes.checked:
        plain, eligible = structs.replace(recipe, terms=without_memory(prior), learn=[]), trusted
        for _ in range(_TRIMMING_ROUNDS):
            first, trusted = CrossFit(boxes, stand_ins, plain.terms, plain, setting).fit(trusted), eligible.clone()
            trusted[first.held_out] &= first.scores >= first.scores.quantile(_DISTRUSTED)
    return CrossFit(boxes, stand_ins, prior, recipe, setting).fit(trusted)


def _counted(fit: Fit, boxes: Boxes, note: bool = False, every_nth: int = _EVERY_NTH_TWIN) -> tuple[Tensor, Scored]:
    """The held-out boxes that set the p-values, as rows of `boxes`."""
    is_twin = boxes.is_twin[fit.held_out]
    keep = ~is_twin | (is_twin.cumsum(0) % every_nth == 0)
    rows, scores = fit.held_out.nonzero()[keep, 0], fit.scores[keep]
    if not boxes.checked:
        keep = ~strays(about_normal(scores))
        if note:
            note_strays(keep)
        rows, scores = rows[keep], scores[keep]
    return rows, Scored(scores, boxes.labels[rows])
