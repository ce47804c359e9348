"""A real detector on real photos, from fitting to figures."""

from dataclasses import replace

import pytest

from detector_ood import evaluate, extract, fit_ood, load_dataset
from detector_ood.data import read_image
from detector_ood.records.matching import Outcome


@pytest.fixture(scope="module")
def splits(aquarium, tmp_path_factory):
    (detector, names, data), folder = aquarium, tmp_path_factory.mktemp("grey")
    train, val, test = (load_dataset(data, split)[::step] for split, step in (("train", 2), ("val", 1), ("test", 3)))
    grey = [replace(sample, image_path=folder / f"{index}.png") for index, sample in enumerate(val[::2])]
    for sample, copy in zip(val[::2], grey, strict=True):
        read_image(sample.image_path).convert("L").save(copy.image_path)
    others = {"val": val, "test": test, "grey": replace(val, samples=grey)}
    records = {name: extract(detector, each, class_names=names, altered_images=0) for name, each in others.items()}
    return records | {"train": extract(detector, train, class_names=names)}


def false_alarms(head, records):
    correct = records[records.outcome == Outcome.CORRECT]
    return head(correct.views, correct.labels).is_ood.float().mean()


def test_default_beats_the_logits_at_a_false_alarm_rate_that_holds(splits):
    """These are the detector's own training images."""
    assert splits["val"].counts()["correct"] == pytest.approx(376, abs=2)
    aurocs = {}
    for recipe in ("paper", "default"):
        head = fit_ood(splits["train"], recipe=recipe)
        assert 0.01 < false_alarms(head, splits["val"]) < 0.09
        aurocs[recipe] = evaluate(splits["test"], head, resamples=0)["flow"]["auroc"]
    assert aurocs["default"] > max(aurocs["paper"] + 0.1, 0.8)


def test_grey_photos_raise_few_alarms_because_the_fit_has_seen_altered_copies(splits):
    taught, untaught = (fit_ood(each) for each in (splits["train"], replace(splits["train"], twin=None)))
    assert false_alarms(taught, splits["grey"]) < 0.12 < false_alarms(untaught, splits["grey"])
