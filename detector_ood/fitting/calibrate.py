"""From held-out familiar boxes to p-values, when fitting and at a new site."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError
from detector_ood.fitting.strays import strays
from detector_ood.score.calibration import MIN_CLASS_BOXES, Calibration, Outsiders
from detector_ood.score.memory import Memory, side_by_side
from detector_ood.score.score import LOWEST, Score

log = logging.getLogger(__name__)

_UNSEEN_CLASSES = 3  # the seen classes are a sample of all, and this many harder ones are allowed for
_TYPICAL_P, _MIN_TYPICAL = 0.1, 0.03
_CHUNK = 4096
_MEMORY_BOXES, _MEMORY_BYTES = 5000, 3_000_000


class Scored(NamedTuple):
    scores: Tensor
    labels: Tensor


def calibration(own: Scored, class_free: Scored | None, covered: Tensor) -> Calibration:
    """`own` has the boxes' scores. `class_free` has those that they get when their classes are left out of the fit."""
    scores, labels, outsiders = own.scores.nan_to_num(LOWEST, LOWEST, LOWEST), own.labels, None
    if class_free is not None:
        counts = class_free.labels.bincount()
        caution = 1 + _UNSEEN_CLASSES / float(counts.sum() ** 2 / counts.square().sum())
        outsiders = Outsiders(~covered, class_free.scores.nan_to_num(LOWEST, LOWEST, LOWEST), caution)
    return Calibration().fit(scores, labels, len(covered) - 1, outsiders)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def site_calibration(score: Score, boxes: Boxes) -> tuple[Calibration, Memory]:
    """P-values from the boxes of a new site, which are then also those that teaching works with."""
    parts = [boxes[rows] for rows in torch.arange(len(boxes)).split(_CHUNK)]
    scores, p_values, _ = map(torch.cat, zip(*(score(part.views, part.labels) for part in parts), strict=True))
    if len(boxes) >= 20 and (p_values > _TYPICAL_P).float().mean() < _MIN_TYPICAL:
        raise OODError(
            f"These {len(boxes):,} boxes cannot be a sample of familiar ones: next to none looks typical to the head. "
            "Calibrating on false alarms or on unknowns would make it miss nearly everything. Give all boxes of some "
            "ordinary images; if these are, the site differs too much, so fit anew there."
        )
    keep = torch.ones(len(boxes), dtype=torch.bool)
    if not boxes.checked:
        keep = ~strays(ndtri(p_values.clamp(max=1 - 1e-4)))
        note_strays(keep)
    boxes, class_free = replace(boxes, labels=score.known(boxes.labels))[keep], None
    if score.fallback is not None:
        free = torch.cat([score.parts(part.views, score.known(part.labels), class_free=True).sum(1) for part in parts])
        class_free = Scored(free[keep], boxes.labels)
    own = calibration(Scored(scores[keep], boxes.labels), class_free, own_group(score, boxes.labels))
    return own, memory_of(score, boxes)


def own_group(score: Score, labels: Tensor) -> Tensor:
    """The labels that are calibrated on their own boxes, and not as outsiders."""
    return score.is_covered | (labels.bincount(minlength=len(score.is_covered)) >= MIN_CLASS_BOXES)


def memory_of(score: Score, boxes: Boxes, held_out_scores: Tensor | None = None) -> Memory:
    """A random sample of the boxes. Without `held_out_scores`, the score must not have been fitted on them."""
    names = score.teachable_views(boxes.views)
    count = min(_MEMORY_BOXES, max(_MEMORY_BYTES // sum(boxes.views[name].shape[1] for name in names), 200))
    rows = torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))[:count].sort().values
    boxes, plain = boxes[rows], Score(score.sum, score.fallback, score.calibration, score.relief)
    scores = plain(boxes.views, boxes.labels)[0] if held_out_scores is None else held_out_scores[rows]
    free = scores if score.fallback is None else score.fallback(boxes.views, boxes.labels).sum(1)
    scores, free = (each.nan_to_num(LOWEST, LOWEST, LOWEST) for each in (scores, free))
    return Memory.of(side_by_side(boxes.views, names), boxes.labels, scores, free, boxes.groups)


def note_strays(kept: Tensor) -> None:
    if count := int((~kept).sum()):
        log.warning("%d of %d unlabelled boxes look like unknowns, and do not count as familiar", count, len(kept))
