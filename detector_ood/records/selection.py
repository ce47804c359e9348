"""Which boxes of some records a fit learns from."""

import numpy as np

from detector_ood.records.matching import Outcome, overlaps

CONFIDENT = 0.5
_MAX_STAND_INS = 5000
_MAX_COVERED = 0.3


def familiar_rows(outcome: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The correct boxes. Without labels, the confident ones; for a timid detector, its more confident half."""
    unlabelled = outcome == Outcome.UNLABELLED
    threshold = min(CONFIDENT, np.median(scores[unlabelled])) if unlabelled.any() else 1
    return (outcome == Outcome.CORRECT) | (unlabelled & (scores >= threshold))


def fitting_rows(outcome: np.ndarray, scores: np.ndarray, seed: int) -> np.ndarray:
    """`familiar_rows`. Familiar objects get weak boxes too, so without labels some of those are drawn."""
    drawn = np.random.default_rng(seed).random(len(scores)) < scores**1.6 / CONFIDENT
    return familiar_rows(outcome, scores) | (drawn & (outcome == Outcome.UNLABELLED))


def stand_in_rows(
    boxes: np.ndarray, image: np.ndarray, outcome: np.ndarray, familiar: np.ndarray, seed: int
) -> np.ndarray:
    """Boxes on something else than a familiar object: not familiar, and not a part or a repeat of a box that is.

    Whether that thing has a label plays no part.
    """
    candidates = np.flatnonzero(~familiar & (outcome != Outcome.IGNORED))
    candidates = np.random.default_rng(seed).permutation(candidates)[:_MAX_STAND_INS]
    good = np.flatnonzero(familiar)
    good = good[image[good].argsort(kind="stable")]
    starts, stops = (image[good].searchsorted(image[candidates], side) for side in ("left", "right"))
    mask = np.zeros(len(boxes), dtype=bool)
    for row, start, stop in zip(candidates, starts, stops, strict=True):
        inside = overlaps(boxes[row, None], boxes[good[start:stop]], crowd=np.ones(stop - start, dtype=bool))
        mask[row] = not (inside >= _MAX_COVERED).any()
    return mask
