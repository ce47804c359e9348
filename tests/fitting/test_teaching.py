import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from detector_ood import OODError, OODHead, Records, evaluate, extract, fit_ood, wrap_with_ood
from detector_ood.fitting.teach import _RIDGE, _logistic
from detector_ood.records.matching import Outcome
from tests.support import CLASSES, blobs, framework, quick, toy_detector

SIZES = {"logits": 4, "backbone": 60, "mid": 30}


def familiar(count, seed):
    return blobs(count, 3, SIZES, seed)


def kind(number, count, seed, length=5.0):
    """Familiar boxes, moved a little in a direction of the kind's own."""
    (views, labels), step = familiar(count, seed), torch.randn(60, generator=torch.Generator().manual_seed(number))
    return views | {"backbone": views["backbone"] + length * step / step.norm()}, labels


def flagged(head, boxes):
    return head(*boxes).is_ood.float().mean().item()


@pytest.fixture(scope="module")
def head():
    return OODHead.fit(*familiar(1200, 0), recipe=quick("default"))


def test_the_regression_is_scikit_learns():
    positives, others = torch.randn(12, 30) + 0.3, torch.randn(200, 30)
    positives, others = positives / 5, others / 5
    x = np.pad(torch.cat([positives, others]).numpy(), ((0, 0), (0, 1)), constant_values=1)
    oracle = LogisticRegression(C=1 / _RIDGE, fit_intercept=False, tol=1e-9, max_iter=5000)
    oracle.fit(x, [1] * 12 + [0] * 200, [1 / 12] * 12 + [1 / 200] * 200)
    np.testing.assert_allclose(_logistic(positives, others, others[:0]), oracle.coef_[0], atol=0.02)


@pytest.mark.parametrize("count", [5, 20])
def test_things_like_the_examples_are_flagged_at_the_same_false_alarm_rate(head, count):
    before = head(*kind(1, 600, 2)).log_likelihood
    taught = head.teach(kind(1, count, 1))
    assert flagged(taught, kind(1, 600, 2)) > max(flagged(head, kind(1, 600, 2)) + 0.3, 0.6)
    assert 0.03 < flagged(taught, familiar(6000, 3)) < 0.07
    assert torch.equal(head(*kind(1, 600, 2)).log_likelihood, before)


def test_things_like_the_fine_ones_are_accepted_and_others_still_flagged(head):
    taught = head.teach(familiar=kind(1, 20, 1, 14))
    assert flagged(taught, kind(1, 600, 2, 14)) < 0.1 < 0.8 < flagged(head, kind(1, 600, 2, 14))
    assert flagged(taught, kind(2, 600, 2, 14)) > flagged(head, kind(2, 600, 2, 14)) - 0.1
    assert 0.03 < flagged(taught, familiar(6000, 3)) < 0.07


@pytest.mark.parametrize("count", [1, 40])
def test_even_answers_without_any_pattern_are_followed(head, count):
    strange, fine = familiar(count, 1), kind(1, count, 2, 30)
    taught = head.teach({"newt": strange}, fine)
    assert taught(*strange).is_ood.all()
    assert set(taught(*strange).looks_like) == {"newt"}
    assert not taught(*fine).is_ood.any()


def test_teaching_again_adds_and_survives_saving_and_export(head, tmp_path):
    head.teach({"newt": kind(1, 15, 1, 8)}).save(tmp_path / "first")
    OODHead.load(tmp_path / "first").teach({"toad": kind(2, 10, 2, 8)}, familiar(3, 5)).save(tmp_path / "second")
    taught = OODHead.load(tmp_path / "second")
    assert taught.taught == {"newt": 15, "toad": 10, None: 3}
    for number, name in ((1, "newt"), (2, "toad")):
        assert (taught(*kind(number, 300, 7, 8)).looks_like == name).mean() > 0.8
    assert (taught(*familiar(600, 8)).looks_like == "").mean() > 0.85

    taught.export_onnx(tmp_path / "head.onnx")
    session = framework("onnxruntime").InferenceSession(tmp_path / "head.onnx")
    for views, labels in (kind(1, 15, 1, 8), kind(2, 50, 9), familiar(0, 0)):
        inputs = {name: view.numpy() for name, view in views.items()} | {"labels": labels.numpy()}
        np.testing.assert_allclose(session.run(None, inputs)[0], taught(views, labels).log_likelihood, 1e-3, 1e-3)


def test_contradictions_are_named_and_a_later_answer_wins(head, caplog):
    boxes = kind(1, 4, 1)
    with pytest.raises(OODError, match=r"contradict each other \(4\).*row 0 is 'newt' and fine"):
        head.teach({"newt": boxes}, boxes)
    corrected = head.teach({"newt": boxes}).teach(familiar=boxes)
    assert "row 0 is now fine" in caplog.text
    assert (corrected.taught, flagged(corrected, boxes)) == ({None: 4}, 0)
    with pytest.raises(OODError, match="nothing to teach"):
        head.teach()


def test_teaching_keeps_a_sites_calibration_and_calibrating_keeps_the_lesson(head, tmp_path):
    head.save(tmp_path / "head")
    at_site = OODHead.load(tmp_path / "head").calibrate(*kind(3, 1500, 1, 6)).teach(kind(1, 20, 2, 12))
    after = head.teach(kind(1, 20, 2, 12)).calibrate(*kind(3, 1500, 1, 6))
    for each in (at_site, after):
        assert 0.03 < flagged(each, kind(3, 3000, 4, 6)) < 0.07
        assert flagged(each, kind(1, 300, 5, 12)) > 0.9


def test_a_head_of_format_1_says_what_to_do_and_that_works(shared):
    folder = shared / "released/f4bd249"
    head, records = OODHead.load(folder / "default.safetensors"), Records.load(folder / "records")
    with pytest.raises(OODError, match="Calibrate it once"):
        head.teach(records[:3])
    correct = records[records.outcome == Outcome.CORRECT]
    assert (
        head.calibrate(correct.views, correct.labels)
        .teach(records[:3])(records[:3].views, records[:3].labels)
        .is_ood.all()
    )


def test_records_name_their_examples_and_the_taught_head_wraps(detector, toy_data):
    head, test = (
        fit_ood(detector, toy_data, class_names=CLASSES),
        extract(detector, toy_data, split="test", class_names=CLASSES),
    )
    rows = np.flatnonzero(test.outcome == Outcome.UNKNOWN)[:2]
    taught = head.teach(test[rows])
    pixels = (
        torch.tensor(np.array(framework("PIL.Image").open(test.image_paths[test.image[rows[0]]]))).permute(2, 0, 1)
        / 255
    )
    [found] = wrap_with_ood(detector, taught)([pixels])
    assert (found["is_ood"][0], found["ood_looks_like"][0]) == (True, "newt")
    with pytest.raises(OODError, match="also went into the head"):
        evaluate(test, taught)
    assert evaluate(test[~np.isin(test.image, test.image[rows])], taught)["flow"]["auroc"] > 0.8
    with pytest.raises(OODError, match="another detector"):
        head.teach(extract(toy_detector(1), toy_data, split="test", class_names=CLASSES)[:2])
