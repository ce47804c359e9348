"""What a user gets from a score and its flags, and figures that neither the class nor the scene can win."""

from typing import NamedTuple

import numpy as np

from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records

RATE = 0.05
MIN_CLASS_BOXES = 19  # fewer correct boxes have no 5 % point


class Outcomes(NamedTuple):
    """Every detection of a test set."""

    labels: np.ndarray
    outcome: np.ndarray
    image: np.ndarray
    object: np.ndarray | None  # which of its image's labelled objects each lies on
    unknown_objects: int | None  # how many labelled objects are of unknown classes, boxed or not

    @classmethod
    def of(cls, records: Records) -> "Outcomes":
        objects = None if records.unknown_objects is None else int(records.unknown_objects.sum())
        return cls(records.labels, records.outcome, records.image, records.object, objects)


class Caught:
    """Unknown boxes that score below the 5 % point of the correct boxes of their own predicted class."""

    def __init__(self, scores: np.ndarray, familiar: np.ndarray, labels: np.ndarray) -> None:
        self._scores, self._classes = scores.astype(float).clip(-1e30, 1e30), {}
        order = np.lexsort((self._scores, labels))
        for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            correct, unknown = rows[familiar[rows]], rows[~familiar[rows]]
            if len(correct) >= MIN_CLASS_BOXES and len(unknown):
                self._classes[int(labels[rows[0]])] = correct, unknown

    def counts(self, weights: np.ndarray | None = None) -> dict[int, tuple[float, float]]:
        """By class, its unknown boxes that are caught and all of them. `weights` repeats each box so many times."""
        weights, counts = np.ones(len(self._scores)) if weights is None else weights, {}
        for label, (correct, unknown) in self._classes.items():
            if (below := weights[correct].cumsum())[-1] > 0:
                place, share = divmod(RATE * (below[-1] - 1), 1)  # as `np.quantile` interpolates
                low, high = self._scores[correct[below.searchsorted([place + 1, place + 2]).clip(max=len(correct) - 1)]]
                caught = self._scores[unknown] < low + share * (high - low)
                counts[label] = float(weights[unknown] @ caught), float(weights[unknown].sum())
        return counts

    def share(self, weights: np.ndarray | None = None) -> float:
        caught, total = np.sum([(0, 0), *self.counts(weights).values()], axis=0)
        return float(caught / total) if total else np.nan


class WithinPhoto:
    """AUROC over the pairs of a correct and an unknown box in one photo. A score that ignores the box gets 0.5."""

    def __init__(self, scores: np.ndarray, familiar: np.ndarray, image: np.ndarray) -> None:
        self._unknown = np.flatnonzero(~familiar)
        distinct, rank = np.unique(scores, return_inverse=True)
        first = image.astype(np.int64) * len(distinct)
        correct, own, first = np.sort((first + rank)[familiar]), (first + rank)[~familiar], first[~familiar]
        end = correct.searchsorted(first + len(distinct))
        self._pairs = end - correct.searchsorted(first)
        self._won = end - (correct.searchsorted(own) + correct.searchsorted(own, side="right")) / 2

    def auroc(self, weights: np.ndarray | None = None) -> float:
        """`weights` repeats whole photos."""
        own = np.ones(len(self._unknown)) if weights is None else weights[self._unknown]
        return float(own @ self._won / pairs) if (pairs := own @ self._pairs) else np.nan


def flag_figures(flagged: np.ndarray, boxes: Outcomes) -> dict[str, float]:
    """What is left for a user who acts on the boxes that are not flagged."""
    correct, unknown = boxes.outcome == Outcome.CORRECT, boxes.outcome == Outcome.UNKNOWN
    closed_set = np.isin(boxes.outcome, (Outcome.CORRECT, Outcome.MISCLASSIFIED, Outcome.BACKGROUND))
    passed = int((unknown & ~flagged).sum())
    figures = {
        "unknown_flagged": flagged[unknown].mean(),
        "correct_flagged": flagged[correct].mean(),
        "unknown_passed": passed,
        "a_ose": passed,
        "wilderness_impact": passed / max(int((closed_set & ~flagged).sum()), 1),
    }
    if boxes.object is not None and boxes.unknown_objects:
        for name, rows in (("objects_boxed", unknown), ("objects_flagged", unknown & flagged)):
            figures[name] = np.unique([boxes.image[rows], boxes.object[rows]], axis=1).shape[1] / boxes.unknown_objects
    return {name: float(value) for name, value in figures.items()}
