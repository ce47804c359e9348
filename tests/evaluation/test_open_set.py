import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector_ood.evaluation.open_set import Caught, Outcomes, WithinPhoto, flag_figures
from detector_ood.records.matching import Outcome


def boxes(seed, count=150):
    """Scores with ties, whether each box is correct, and a number from 0 to 2."""
    random = np.random.default_rng(seed)
    familiar = random.random(count) < 0.7
    return (random.normal(size=count) + familiar).round(1), familiar, random.choice(3, count, p=[0.5, 0.4, 0.1])


@given(st.integers(0, 999))
def test_caught_is_below_numpys_five_percent_point_of_each_common_class(seed):
    scores, familiar, labels = boxes(seed)
    times, caught = np.random.default_rng(seed).integers(0, 3, len(scores)), []
    for label in range(3):
        correct, unknown = (np.repeat(scores, times * (labels == label) * kind) for kind in (familiar, ~familiar))
        if (familiar & (labels == label)).sum() >= 19:
            caught += list(unknown < np.quantile(correct, 0.05) - 1e-9)
    assert Caught(scores, familiar, labels).share(times.astype(float)) == pytest.approx(np.mean(caught))


@given(st.integers(0, 999))
def test_auroc_within_a_photo_counts_its_pairs(seed):
    scores, familiar, image = boxes(seed, 60)
    pairs = (image[:, None] == image) & familiar[:, None] & ~familiar
    expected = ((scores[:, None] > scores) + (scores[:, None] == scores) / 2)[pairs].mean()
    assert WithinPhoto(scores, familiar, image).auroc() == pytest.approx(expected)


def test_neither_the_class_nor_the_photo_wins_its_figure():
    _, familiar, group = boxes(0, 600)
    assert Caught(group * 1.0, familiar, group).share() == 0
    assert WithinPhoto(group * 1.0, familiar, group).auroc() == 0.5


def test_figures_of_the_flags_on_a_worked_example():
    kinds = [Outcome.CORRECT] * 4 + [Outcome.BACKGROUND, Outcome.MISCLASSIFIED, Outcome.IGNORED] + [Outcome.UNKNOWN] * 4
    flagged = np.array([1, 0, 0, 0, 0, 1, 0, 1, 1, 0, 0], bool)
    image, lies_on = np.array([0] * 10 + [1]), np.array([0, 1, 2, 3, -1, 4, 5, 6, 6, 7, 6])
    figures = flag_figures(flagged, Outcomes(np.zeros(11), np.array(kinds), image, lies_on, unknown_objects=10))
    closed_precision, open_precision = 3 / 4, 3 / 6
    assert figures == pytest.approx(
        {
            "correct_flagged": 1 / 4,
            "unknown_flagged": 2 / 4,
            "unknown_passed": 2,
            "a_ose": 2,
            "wilderness_impact": closed_precision / open_precision - 1,
            "objects_boxed": 3 / 10,
            "objects_flagged": 1 / 10,
        }
    )
