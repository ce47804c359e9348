"""What each detection lies on, by the open-set protocol."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from detector_ood.core.errors import OODError, listing
from detector_ood.core.names import as_trained, name_key
from detector_ood.data import Sample

MIN_IOU = 0.5
NOTHING = -1


class Outcome(IntEnum):
    CORRECT = 0  # on an object of its own class
    MISCLASSIFIED = 1  # on an object of another class that the detector knows
    UNKNOWN = 2  # on an object of a class that the detector does not know
    BACKGROUND = 3  # on no labelled object
    IGNORED = 4  # on a `difficult` or crowd box
    UNLABELLED = 5  # in an image without labels


def count_outcomes(outcome: np.ndarray) -> dict[str, int]:
    return {each.name.lower(): int((outcome == each).sum()) for each in Outcome}


def describe_outcomes(outcome: np.ndarray) -> str:
    return (
        ", ".join(f"{count:,} {name}" for name, count in count_outcomes(outcome).items() if count) or "no"
    ) + " boxes"


def overlaps(boxes: np.ndarray, others: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """(N, M) intersection over union. For a `crowd` column, as in COCO, the share of the box that lies inside it."""
    corners = np.maximum(boxes[:, None, :2], others[:, :2]), np.minimum(boxes[:, None, 2:], others[:, 2:])
    shared = (corners[1] - corners[0]).clip(0).prod(2)
    areas, other_areas = ((each[:, 2:] - each[:, :2]).prod(1) for each in (boxes, others))
    union = areas[:, None] + (other_areas - shared) * (1 if crowd is None else ~crowd)
    return np.nan_to_num(shared / np.maximum(union, 1e-9))


def pair_up(
    boxes: np.ndarray, labels: np.ndarray, others: np.ndarray, other_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of two sets of detections that have one label and overlap each other most."""
    overlap = overlaps(boxes, others) * (labels[:, None] == other_labels)
    if not overlap.size:
        return np.zeros(0, int), np.zeros(0, int)
    rows, best = np.arange(len(boxes)), overlap.argmax(1)
    mutual = (overlap.argmax(0)[best] == rows) & (overlap.max(1) >= MIN_IOU)
    return rows[mutual], best[mutual]


class Matcher:
    """Matches by name, never by position. `truth_names` are the detector's classes, then the data's other ones."""

    def __init__(self, class_names: Sequence[str], data_names: Sequence[str]) -> None:
        self._ids: dict[str, int] = {}
        for label, name in enumerate(class_names):
            self._ids.setdefault(name_key(name), label)
        self._label_ids = np.array([self._ids[name_key(name)] for name in class_names])
        self.truth_names = list(class_names)
        for name in data_names:
            if (
                name_key(name) not in self._ids
                and (label := self._ids.get(name_key(as_trained(name)), -1)) in self._label_ids
            ):
                self._ids[name_key(name)] = label
            if self._ids.setdefault(name_key(name), len(self.truth_names)) == len(self.truth_names):
                self.truth_names.append(name)
        self.shares_a_class = any(self._ids[name_key(name)] < len(class_names) for name in data_names)

    def unknown_objects(self, sample: Sample) -> int:
        classes = np.array([self._ids[name_key(name)] for name in sample.class_names], dtype=int)
        return int(((classes >= len(self._label_ids)) & ~sample.ignored).sum())

    def __call__(self, boxes: np.ndarray, labels: np.ndarray, sample: Sample) -> tuple[np.ndarray, ...]:
        """Each detection's outcome, and the class and the index of the object that it lies on (or `NOTHING`)."""
        if not sample.class_names:
            return tuple(np.full(len(boxes), each) for each in (Outcome.BACKGROUND, NOTHING, NOTHING))
        classes = np.array([self._ids[name_key(name)] for name in sample.class_names])
        overlap = overlaps(boxes, sample.boxes, sample.crowd)
        hits = overlap >= MIN_IOU
        own_class = self._label_ids[labels][:, None] == classes
        # An object of its own class wins, a counted one first; then whichever it overlaps most.
        rank = hits * (4 * own_class + 2 * (own_class & ~sample.ignored) + np.where(sample.crowd, 0.01, overlap))
        best, found = rank.argmax(1), hits.any(1)
        outcome = np.select(
            [
                ~found,
                sample.ignored[best],
                classes[best] == self._label_ids[labels],
                classes[best] < len(self._label_ids),
            ],
            [Outcome.BACKGROUND, Outcome.IGNORED, Outcome.CORRECT, Outcome.MISCLASSIFIED],
            Outcome.UNKNOWN,
        )
        return outcome, np.where(found, classes[best], NOTHING), np.where(found, best, NOTHING)


def check_class_order(labels: np.ndarray, truth: np.ndarray, outcome: np.ndarray, names: Sequence[str]) -> None:
    """Raise if the boxes show that the names are in another order than the detector's labels.

    A weak detector may take a rare class for a common one. It does not also take that one for a third, and the
    mistakes are not most of its boxes.
    """
    on_known = (outcome == Outcome.CORRECT) | (outcome == Outcome.MISCLASSIFIED)
    moved, boxes = {}, 0
    for label in np.unique(labels[outcome == Outcome.MISCLASSIFIED]):
        votes = np.bincount(truth[on_known & (labels == label)])
        if names[commonest := int(votes.argmax())] != names[label] and votes.max() >= max(5, 0.75 * votes.sum()):
            moved[label], boxes = commonest, boxes + votes.max()
    if any(target in moved for target in moved.values()) or boxes > max(20, on_known.sum() / 2):
        swaps = listing(f"{names[label]} on {names[target]}" for label, target in moved.items())
        raise OODError(
            f"The class order differs between the detector and the data: its boxes mostly lie so: {swaps}. "
            "Give the class names in the order of the detector's labels, and check the order in the data's files."
        )
