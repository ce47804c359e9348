from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from detector_ood.data import Sample
from detector_ood.records.matching import Matcher, Outcome, check_class_order, overlaps

BOX, HALF, ELSEWHERE = [0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]


def test_overlap_agrees_with_torchvision():
    boxes = torch.rand(2, 30, 2, 2).sort(2).values.flatten(2)
    np.testing.assert_allclose(overlaps(*boxes.numpy()), box_iou(*boxes), atol=1e-6)


@pytest.mark.parametrize(
    ("objects", "outcome", "truth"),
    [
        ([], Outcome.BACKGROUND, None),
        ([("cat", ELSEWHERE)], Outcome.BACKGROUND, None),
        ([("cat", [0, 0, 10, 4.9])], Outcome.BACKGROUND, None),
        ([("cat", HALF)], Outcome.CORRECT, "cat"),
        ([("dog", BOX)], Outcome.MISCLASSIFIED, "dog"),
        ([("newt", BOX)], Outcome.UNKNOWN, "newt"),
        ([("newt", BOX), ("cat", HALF)], Outcome.CORRECT, "cat"),
        ([("dog", HALF), ("newt", BOX)], Outcome.UNKNOWN, "newt"),
        ([("cat", BOX, "difficult")], Outcome.IGNORED, "cat"),
        ([("cat", BOX, "difficult"), ("cat", HALF)], Outcome.CORRECT, "cat"),
        ([("newt", [0, 0, 99, 99], "crowd")], Outcome.IGNORED, "newt"),
        ([("dog", [0, 0, 99, 99], "crowd"), ("newt", HALF)], Outcome.UNKNOWN, "newt"),
    ],
)
def test_what_a_cat_detection_lies_on(objects, outcome, truth):
    flags = [
        np.array([bool(set(each[2:]) & kinds) for each in objects], bool)
        for kinds in ({"difficult", "crowd"}, {"crowd"})
    ]
    sample = Sample(
        Path(), np.array([each[1] for each in objects], float).reshape(-1, 4), [each[0] for each in objects], *flags
    )
    matcher = Matcher(["dog", "cat"], ["newt", "cat", "dog"])
    [found], [index], _ = matcher(np.array([BOX], float), np.array([1]), sample)
    assert (found, [*matcher.truth_names, None][index]) == (outcome, truth)


def test_a_weak_class_is_not_taken_for_a_wrong_order():
    labels, truth = np.repeat([0, 1, 1], [100, 30, 2]), np.repeat([0, 0, 1], [100, 30, 2])
    check_class_order(labels, truth, (labels != truth).astype(int), ["fish", "shark"])
    with pytest.raises(ValueError, match="'fish on shark', 'shark on fish'"):
        check_class_order(labels, 1 - labels, np.ones_like(labels), ["fish", "shark"])
