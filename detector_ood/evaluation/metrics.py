"""Open-set metrics. Correct detections are the positives, unknown ones the negatives, and high scores mean correct."""

import numpy as np

from detector_ood.core.errors import OODError

FPRS = (5, 10, 20)


def check_both_kinds(familiar: np.ndarray) -> None:
    if familiar.all() or not familiar.any():
        raise OODError(
            f"The test set gave {int(familiar.sum()):,} correct and {int((~familiar).sum()):,} unknown detections; the "
            "figures need both. Use a split with labelled objects of the detector's classes and of others, or give "
            "the unfamiliar images apart (--unfamiliar)."
        )


class Ranking:
    """Scores sorted once, so that resampling, which only reweights boxes, needs no further sort."""

    def __init__(self, scores: np.ndarray, familiar: np.ndarray) -> None:
        if broken := int(np.isnan(scores).sum()):
            raise OODError(f"{broken:,} of {len(scores):,} scores are NaN. Check the detector's logits.")
        self._distinct, rank = np.unique(-scores, return_inverse=True)
        self._cell = 2 * rank + familiar

    def _counts(self, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Familiar and unknown boxes at each distinct score, from the highest down."""
        counts = np.bincount(self._cell, weights, 2 * len(self._distinct))
        return counts[1::2], counts[::2]

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """FPR and TPR at every threshold, from (0, 0) to (1, 1)."""
        tpr, fpr = (np.concatenate([[0], each.cumsum() / each.sum()]) for each in self._counts(None))
        return fpr, tpr

    def figures(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """AUROC, average precision, the best TPR at no more than each FPR, and the least FPR at 95 % TPR."""
        familiar, unknown = self._counts(weights)
        accepted, mistaken = familiar.cumsum(), unknown.cumsum()
        positives, negatives = accepted[-1], mistaken[-1]
        figures = {
            "auroc": unknown @ (accepted - familiar / 2) / positives / negatives,
            "aupr": familiar @ (accepted / np.maximum(accepted + mistaken, 1)) / positives,
        }
        for percent in FPRS:
            reach = mistaken.searchsorted(negatives * percent / 100, side="right")
            figures[f"tpr_at_{percent}_fpr"] = accepted[reach - 1] / positives if reach else 0
        figures["fpr_at_95_tpr"] = mistaken[accepted.searchsorted(positives * 95 / 100)] / negatives
        return {name: float(value) for name, value in figures.items()}


def auroc_by_class(scores: np.ndarray, familiar: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """AUROC among the boxes of each predicted class that has both kinds."""
    classes = np.intersect1d(labels[familiar], labels[~familiar])
    rows = {int(label): labels == label for label in classes}
    return {label: Ranking(scores[own], familiar[own]).figures()["auroc"] for label, own in rows.items()}


def same_class_auroc(by_class: dict[int, float], familiar: np.ndarray, labels: np.ndarray) -> float | None:
    """The classes' AUROCs, weighted by their unknowns. Unlike the pooled figure, class mix cannot win it."""
    if not by_class:
        return None
    return float(np.average(list(by_class.values()), weights=np.bincount(labels[~familiar])[list(by_class)]))
