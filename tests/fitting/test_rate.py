"""About the stated share of familiar boxes is flagged, whatever ordinary data the fit was given."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detector_ood import OODError, OODHead, extract, fit_ood, load_dataset
from detector_ood.core.copies import copy_groups
from detector_ood.core.inputs import checked_boxes
from detector_ood.core.recipe import load_recipe
from detector_ood.data import read_image
from detector_ood.fitting.calibrate import site_calibration
from detector_ood.fitting.fit import Material, fit_checkpoint
from detector_ood.fitting.strays import strays
from detector_ood.records.matching import Outcome
from detector_ood.records.selection import stand_in_rows
from tests.support import blobs

SIZES = {"logits": 12, "backbone": 96, "mid": 24}
NAMES = list("abcdefghijkl")


def detections(count, seed=0, classes=12):
    """Blobs whose logits are those of a classifier."""
    views, labels = blobs(count, classes, SIZES, seed)
    views["logits"] = views["logits"] / 3 + 8 * torch.eye(12)[labels]
    return views, labels


def unknowns(count, seed):
    """One kind of thing, between the first two classes, that is called the first."""
    (first, _), (second, _) = detections(count, seed, 1), detections(2 * count, seed + 1, 2)
    return {name: (first[name] + second[name][1::2]) / 2 for name in SIZES}, torch.zeros(count, dtype=torch.long)


def joined(*parts):
    return {name: torch.cat([views[name] for views, _ in parts]) for name in SIZES}, torch.cat([y for _, y in parts])


def flagged(head, boxes):
    return head(*boxes).is_ood.float().mean().item()


def flagged_records(head, records):
    correct = records[records.outcome == Outcome.CORRECT]
    return flagged(head, (correct.views, correct.labels))


@given(st.lists(st.integers(1, 6), min_size=25, max_size=40), st.integers(0, 99))
def test_frames_of_one_clip_form_one_group_wherever_they_stand(lengths, seed):
    random = torch.Generator().manual_seed(seed)
    clip = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    clip = clip[torch.randperm(len(clip), generator=random)]
    scenes = 3 + torch.randn(len(lengths), 128, generator=random)[clip]
    groups = copy_groups(scenes + 0.1 * torch.randn(scenes.shape, generator=random), torch.ones(len(clip)))
    assert torch.equal(groups[:, None] == groups, clip[:, None] == clip)


def test_one_long_recording_is_cut_into_stretches():
    angles = torch.arange(900.0)[:, None] / 150  # a camera that turns slowly, never quite back to its start
    groups = copy_groups(torch.cat([angles.sin(), angles.cos(), torch.full_like(angles, 5)], 1), torch.ones(900))
    assert groups.tolist() == [start for start in range(0, 900, 150) for _ in range(150)]


def test_frames_given_as_tensors_do_not_vouch_for_each_other():
    views, labels = detections(240, classes=3)
    frames = {name: view.repeat(8, 1) + 0.05 * torch.randn(1920, view.shape[1]) for name, view in views.items()}
    head = OODHead.fit(frames, labels.repeat(8), torch.arange(1920) // 3)
    assert flagged(head, detections(1500, 1, 3)) < 0.1


@pytest.mark.parametrize("scenes", ["kept", "not kept, as in format 1"])
def test_video_frames_do_not_vouch_for_each_other(aquarium, tmp_path, scenes):
    detector, names, data = aquarium
    clips, frames = load_dataset(data, "train")[::12], []
    for sample in clips:
        image = read_image(sample.image_path)
        for frame in range(4):
            image.crop((0, 0, image.width - frame, image.height)).save(path := tmp_path / f"{len(frames)}.jpg")
            frames.append(replace(sample, image_path=path))
    options = {"class_names": names, "altered_images": 0}
    train, val = (
        extract(detector, each, **options) for each in (replace(clips, samples=frames), load_dataset(data, "val")[::2])
    )
    head = fit_ood(train if scenes == "kept" else replace(train, scenes=None))
    assert "fish" not in head.uncovered_classes
    assert flagged_records(head, val) < 0.13


@pytest.mark.parametrize("count", [0, 2])
def test_classes_with_few_boxes_or_none_are_judged_by_what_carries_over(count, caplog):
    views, labels = detections(2400)
    keep = (labels < 6) | (torch.arange(2400) < 12 * count)
    head = OODHead.fit({name: view[keep] for name, view in views.items()}, labels[keep], class_names=NAMES)
    assert head.uncovered_classes == list("ghijkl")
    assert "'g', 'h'" in caplog.text
    views, labels = detections(2400, seed=1)
    assert head(views, labels).is_ood[labels >= 6].float().mean() < 0.15
    views["logits"][:, 0] = views["logits"].amax(1)  # as likely another class
    assert head(views, labels).is_ood[labels >= 6].float().mean() > 0.9


def test_a_fit_in_which_no_class_has_enough_boxes_still_holds_its_rate(tmp_path):
    OODHead.fit(*detections(72)).save(tmp_path / "head")
    head = OODHead.load(tmp_path / "head")
    assert len(head.uncovered_classes) == 12
    assert 0 < flagged(head, detections(2400, seed=1)) < 0.15


@pytest.mark.parametrize("share", [0, 0.1])
def test_strays_are_the_excess_over_a_normal_distribution(share):
    count = int(4000 * share)
    scores = torch.cat([torch.randn(4000 - count), torch.randn(count) - 3])
    assert scores[~strays(scores)].quantile(0.05).item() == pytest.approx(-1.645, abs=0.2)


def test_a_tenth_of_unknowns_among_unchecked_boxes_costs_little_of_the_catch():
    clean, field = detections(1800, classes=3), joined(detections(1800, 1, 3), unknowns(200, 2))
    strange, familiar, unchecked = (
        unknowns(300, 5),
        detections(3000, 9, 3),
        replace(checked_boxes(*field), checked=False),
    )
    fitted = OODHead(fit_checkpoint(Material(unchecked, NAMES), load_recipe("default"), seed=0))
    calibrated, trusting = (
        OODHead.fit(*clean, class_names=NAMES),
        OODHead.fit(*clean, class_names=NAMES).calibrate(*field),
    )
    calibrated.score.calibration, _ = site_calibration(calibrated.score, unchecked)
    assert flagged(trusting, strange) < 0.5
    for head in (fitted, calibrated):
        assert flagged(head, strange) > 0.9
        assert flagged(head, familiar) < 0.1


def test_false_alarms_and_unknowns_are_refused_as_a_site():
    head, (views, labels) = OODHead.fit(*detections(900, classes=3)), detections(3000, 1, 3)
    alarms, before = head(views, labels).is_ood, head(views, labels).p_value
    for site in (({name: view[alarms] for name, view in views.items()}, labels[alarms]), unknowns(100, 2)):
        with pytest.raises(OODError, match="cannot be a sample of familiar"):
            head.calibrate(*site)
    assert torch.equal(head(views, labels).p_value, before)


def test_stand_ins_lie_apart_from_familiar_boxes_whatever_their_label():
    boxes = np.float32(
        [[0, 0, 10, 10], [1, 1, 4, 4], [20, 20, 30, 30], [20, 20, 30, 30], [20, 20, 30, 30], [1, 1, 4, 4]]
    )
    kinds = [
        Outcome.CORRECT,
        Outcome.BACKGROUND,
        Outcome.BACKGROUND,
        Outcome.UNKNOWN,
        Outcome.IGNORED,
        Outcome.BACKGROUND,
    ]
    chosen = stand_in_rows(boxes, np.array([0, 0, 0, 0, 0, 1]), np.array(kinds), np.arange(6) == 0, seed=0)
    assert chosen.tolist() == [False, False, True, True, False, True]
