"""Deep ensembles, from several detectors' records of the same images."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from detector_ood.core.errors import OODError, listing
from detector_ood.core.names import name_key
from detector_ood.evaluation.baselines import class_probabilities, negative_entropy
from detector_ood.records.matching import MIN_IOU, overlaps
from detector_ood.records.records import Records


def _classes(records: Records) -> list[str]:
    return [name_key(name) for name in records.detector.class_names[records.detector.first_class :]]


def _rows_by_image(records: Records) -> dict[int, np.ndarray]:
    ids = records.image_ids[records.image]
    order = ids.argsort(kind="stable")
    distinct, starts = np.unique(ids[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def mean_probabilities(test: Records, members: Sequence[Records]) -> Tensor:
    """For each test box, the mean over all detectors of the class probabilities of the box that overlaps it most.

    A detector with no box there votes for the background.
    """
    total, classes, own_rows = class_probabilities(test), _classes(test), _rows_by_image(test)
    for member in members:
        if sorted(_classes(member)) != sorted(classes):
            raise OODError(
                f"An ensemble member has other classes: {listing(_classes(member))}, not {listing(classes)}."
            )
        if not np.isin(test.image_ids, member.image_ids).all():
            raise OODError("An ensemble member's records lack some test images. Extract all members on the same split.")
        theirs = class_probabilities(member)[:, list(map(_classes(member).index, classes))]
        for image, rows in _rows_by_image(member).items():
            if image in own_rows:
                overlap = overlaps(test.boxes[own_rows[image]], member.boxes[rows])
                found = overlap.max(1) >= MIN_IOU
                total[own_rows[image][found]] += theirs[rows[overlap.argmax(1)[found]]]
    return total / (1 + len(members))


def ensemble_softmax(test: Records, members: Sequence[Records]) -> np.ndarray:
    return mean_probabilities(test, members).amax(1).numpy()


def ensemble_entropy(test: Records, members: Sequence[Records]) -> np.ndarray:
    return negative_entropy(mean_probabilities(test, members))


ENSEMBLES = {each.__name__: each for each in (ensemble_softmax, ensemble_entropy)}
