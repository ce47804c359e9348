import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detector_ood.score.calibration import Calibration

SCORES = st.lists(st.integers(-20, 20).map(float), min_size=19, max_size=90).map(torch.tensor)


def conformal(held_out, scores):
    return (1 + (held_out <= scores[:, None]).sum(1)) / (1 + len(held_out))


@given(SCORES, SCORES)
def test_p_values_follow_the_definition_with_ties(held_out, scores):
    calibration = Calibration().fit(held_out, torch.arange(len(held_out)) % 2, 2)
    torch.testing.assert_close(calibration(scores, torch.arange(len(scores)) % 3), conformal(held_out, scores))


def test_a_large_set_is_thinned_without_ever_lowering_a_p_value():
    held_out, scores = torch.randn(200_000), 2 * torch.randn(500)
    calibration = Calibration().fit(held_out, torch.zeros(200_000, dtype=torch.long), 1)
    ratio = calibration(scores, torch.zeros(500, dtype=torch.long)) / conformal(held_out, scores)
    assert calibration.knots[0].numel() <= 1024
    assert 1 - 1e-6 <= ratio.min() <= ratio.max() < 1.01


def test_no_class_takes_the_false_alarms_of_the_others():
    def draw(counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return torch.randn(len(labels)) - torch.tensor([0, 3, 6, 6, 6, 6])[labels], labels

    calibration = Calibration().fit(*draw([5000, 500, 90, 90, 90, 90]), 6)
    scores, labels = draw([4000] * 6)
    p_values = calibration(scores, labels)
    for label in range(6):
        assert (p_values[labels == label] <= 0.05).float().mean() == pytest.approx(0.05, abs=0.025)
    assert calibration(torch.full((6,), -99.0), torch.arange(6)).tolist() == [calibration.lowest_rate] * 6
