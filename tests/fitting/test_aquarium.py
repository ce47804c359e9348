"""A real detector on real photos, from fitting to figures."""

import pytest
import torch

from detector_ood import evaluate, extract, fit_ood, load_dataset
from detector_ood.records.matching import Outcome


def test_default_beats_the_logits_at_a_false_alarm_rate_that_holds(aquarium):
    detector, names, data = aquarium
    steps = {"train": 2, "val": 1, "test": 3}
    train, val, test = (
        extract(detector, load_dataset(data, split)[::step], class_names=names) for split, step in steps.items()
    )
    assert val.counts()["correct"] == pytest.approx(376, abs=2)
    val, aurocs = val[val.outcome == Outcome.CORRECT], {}
    for recipe in ("paper", "default"):
        head = fit_ood(train, recipe=recipe)
        assert 0.01 < head(val.views, torch.from_numpy(val.labels)).is_ood.float().mean() < 0.09
        aurocs[recipe] = evaluate(test, head, resamples=0)["flow"]["auroc"]
    assert aurocs["default"] > max(aurocs["paper"] + 0.1, 0.8)
