import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torchvision.transforms.functional import to_tensor

from detector_ood import fit_ood, wrap_with_ood
from detector_ood.core.conditions import NAMES
from tests.support import CLASSES, picture, toy_detector


def photo(seed):
    """Warm, with some grain, and as varied as photos are."""
    random = np.random.default_rng(seed)
    pixels = np.array(picture(seed)) * [1, 0.75, 0.45] * random.uniform(0.7, 1) + random.normal(0, 12, (64, 96, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def head():
    return fit_ood(toy_detector(), map(photo, range(80)), class_names=CLASSES)


@torch.no_grad()
def watched(model, images):
    for image in images:
        model([to_tensor(image)])
    return model.monitor


@pytest.mark.parametrize("is_still", [False, True])
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("colour", lambda image: Image.merge("RGB", image.split()[::-1])),
        ("sharpness", lambda image: image.filter(ImageFilter.GaussianBlur(2))),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(0.25)),
        ("brightness", lambda image: Image.new("RGB", image.size)),
    ],
)
def test_a_change_is_named_within_50_frames_and_logged_once(head, detector, caplog, kind, change, is_still):
    model, seeds = wrap_with_ood(detector, head), [100] * 110 if is_still else range(100, 210)
    assert not watched(model, map(photo, seeds[:42])).drifted
    assert kind in watched(model, (change(photo(seed)) for seed in seeds[42:92])).moved
    watched(model, (change(photo(seed)) for seed in seeds[92:]))
    assert caplog.text.count("no longer resembles") == 1
    assert f"The {kind} has" in str(model.monitor)
    assert {type(each) for each in model.monitor.figures.values()} == {int, float}


def test_half_the_input_size_is_drift_until_calibrating_and_another_aspect_is_not(head, detector):
    model = wrap_with_ood(detector, head := copy.deepcopy(head))
    assert not watched(model, [photo(100).crop((0, 0, 64, 64))] * 44).drifted
    detector.transform.min_size, detector.transform.max_size = (32,), 48
    assert "input size" in watched(model, map(photo, range(100, 144))).moved
    head.calibrate(detector, map(photo, range(200, 240)))
    assert not watched(model, map(photo, range(300, 344))).drifted


def test_an_empty_scene_and_a_few_unknowns_are_no_drift_but_a_flood_of_flags_is(head, detector):
    monitor = watched(wrap_with_ood(detector, head), [Image.new("RGB", (96, 64), "grey")] * 44)
    assert not monitor.drifted
    usual = [head.info.conditions[name].mean for name in NAMES]
    for boxes, flagged, moved in ((3, 3, []), (30, 4, []), (30, 25, ["share flagged"])):
        for _ in range(20):
            monitor.add(np.array([*usual, boxes, flagged]))
        assert monitor.moved == moved


def test_threads_lose_no_frame(head, detector):
    model = wrap_with_ood(detector, head)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: watched(model, map(photo, range(seed, seed + 30))).figures, range(100, 220, 30)))
    assert (model.monitor.figures["frames"], model.monitor.drifted) == (120, False)
