"""From held-out familiar boxes to p-values, when fitting and at a new site."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError
from detector_ood.fitting.strays import strays
from detector_ood.score.calibration import MIN_CLASS_BOXES, Calibration, Outsiders
from detector_ood.score.score import LOWEST, Score

log = logging.getLogger(__name__)

_UNSEEN_CLASSES = 3  # the seen classes are a sample of all, and this many harder ones are allowed for
_TYPICAL_P, _MIN_TYPICAL = 0.1, 0.03
_CHUNK = 4096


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
def site_calibration(score: Score, boxes: Boxes) -> Calibration:
    """P-values from the boxes of a new site."""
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
    labels, class_free, own_group = score.known(boxes.labels)[keep], None, score.is_covered
    if score.fallback is not None:
        free = torch.cat([score.fallback(part.views, score.known(part.labels)).sum(1) for part in parts])
        class_free = Scored(free[keep], labels)
        own_group = own_group | (labels.bincount(minlength=len(own_group)) >= MIN_CLASS_BOXES)
    return calibration(Scored(scores[keep], labels), class_free, own_group)


def note_strays(kept: Tensor) -> None:
    if count := int((~kept).sum()):
        log.warning("%d of %d unlabelled boxes look like unknowns, and do not count as familiar", count, len(kept))
