import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score
from torch.nn.functional import softplus

from detector_ood import OODError, OODHead, evaluate, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.core.boxes import Boxes, even_sample, folds_by_image
from detector_ood.fitting.weights import learn_weights
from detector_ood.records.matching import Outcome
from tests.support import CLASSES, blobs, quick, toy_detector


def auroc(head, familiar, strange):
    scores = [head(*boxes).log_likelihood for boxes in (familiar, strange)]
    return roc_auc_score([1] * len(scores[0]) + [0] * len(scores[1]), torch.cat(scores))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), min_size=4, max_size=80), st.integers(0, 9))
def test_folds_keep_images_whole_and_none_is_empty(rows, seed):
    labels, images = torch.tensor(rows).T
    folds = folds_by_image(Boxes({}, labels, images), 4, seed)
    assert folds.unique().tolist() == [0, 1, 2, 3][: max(folds.max() + 1, 2)]
    if images.bincount().max() <= 0.75 * len(images):
        assert all(len(folds[images == image].unique()) == 1 for image in images)


def test_thinning_spares_rare_classes():
    labels = np.repeat([0, 1, 2], [1000, 10, 300])
    assert np.bincount(labels[even_sample(labels, 210, seed=0)]).tolist() == [100, 10, 100]


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_a_constant_column_and_a_constant_view_do_no_harm(recipe):
    def boxes(count, **settings):
        views, labels = blobs(count, **settings)
        views["logits"][:, 0], views["mid"][:] = 7, 0
        return views, labels

    head = OODHead.fit(*boxes(600), recipe=quick(recipe))
    assert head(*boxes(500, seed=1)).log_likelihood.min() > -1e3
    assert auroc(head, boxes(200, seed=1), boxes(200, seed=2, shift=4)) > 0.95


@pytest.mark.parametrize("classes", [1, 3])
def test_twenty_boxes_a_class_are_enough(classes):
    head = OODHead.fit(*blobs(20 * classes, classes))
    assert auroc(head, blobs(200, classes, seed=1), blobs(200, classes, seed=2, shift=2)) > 0.95
    assert head(*blobs(2000, classes, seed=1)).is_ood.float().mean() < 0.12


@pytest.mark.parametrize("name", ["logits", "my features"])
def test_a_lone_view_gets_a_density_that_sees_holes(name):
    def ring(count, radius):
        angle = 6.3 * torch.rand(count)
        points = torch.stack([angle.sin(), angle.cos()], 1) * radius + 0.1 * torch.randn(count, 2)
        return {name: torch.nn.functional.pad(points, (0, 1), value=9)}, torch.zeros(count)

    assert auroc(OODHead.fit(*ring(400, 2)), ring(200, 2), ring(200, 0.5)) > 0.95


def test_too_few_boxes():
    with pytest.raises(OODError, match="Too few boxes to fit on: 19"):
        OODHead.fit(*blobs(19))
    with pytest.raises(OODError, match=r"Too few boxes.*to calibrate on"):
        OODHead.fit(*blobs(40), recipe=quick("paper"))


def test_an_uncovered_class_is_reported_and_scored_against_the_others(caplog):
    head = OODHead.fit(*blobs(300), class_names=["a", "b", "c", "yeti"])
    assert "'yeti'" in caplog.text
    assert head.uncovered_classes == ["yeti"]
    like_known, strange = (head(blobs(90, seed=1, shift=shift)[0], torch.full((90,), 3)) for shift in (0, 9))
    assert like_known.log_likelihood.median() > strange.log_likelihood.max() > -1e4
    assert like_known.is_ood.float().mean() < 0.3
    assert strange.is_ood.all()
    assert head(blobs(90, seed=1)[0], torch.full((90,), 4)).is_ood.all()  # the detector has no such label


def test_a_misspelt_term_is_refused_before_the_detector_starts(detector, toy_data):
    detector.register_forward_hook(lambda *_: pytest.fail("the detector ran"))
    with pytest.raises(OODError, match=r"no term 'neighbor'.*'neighbour'"):
        fit_ood(detector, toy_data, class_names=CLASSES, recipe=quick("default", "terms.mid.neighbor=1"))


def test_weights_agree_with_a_bounded_optimiser():
    familiar, strange, prior = torch.randn(300, 4), torch.randn(80, 4) - torch.tensor([2, 1, 0, -2]), torch.ones(4)

    def loss(point):
        weights, bias = torch.tensor(point[:-1]), point[-1]
        misfit = (
            softplus(-familiar.double() @ weights - bias).mean() + softplus(strange.double() @ weights + bias).mean()
        )
        return float(misfit + 0.1 * (weights - 0.5).square().sum())

    expected = minimize(loss, np.ones(5), bounds=[(0, None)] * 4 + [(None, None)]).x[:-1]
    assert expected[3] == 0
    np.testing.assert_allclose(learn_weights(familiar, strange, prior, 0.1), 4 * expected / expected.sum(), atol=1e-3)


def test_non_finite_boxes_are_left_out_and_counted(caplog):
    views, labels = blobs(90)
    views["mid"][:4, 0] = float("nan")
    assert sum(OODHead.fit(views, labels).info.boxes_per_class) == 86
    assert "4 of 90 boxes" in caplog.text


def test_left_out_classes_favour_the_view_that_tells_classes_apart():
    views, labels = blobs(400, classes=4)
    views["mid"] = torch.randn_like(views["mid"])
    views["backbone"] += 3 * torch.randn_like(views["backbone"])
    fixed, learnt = (
        OODHead.fit(views, labels, recipe=quick("default", *each)) for each in ([], ["learn=backbone,mid"])
    )
    assert learnt.score.sum.view_weights["backbone"] > 1.2 * fixed.score.sum.view_weights["backbone"]
    assert learnt.score.sum.view_weights["logits"] == pytest.approx(fixed.score.sum.view_weights["logits"])


def test_examples_of_unknowns_are_taught():
    def strange(count, seed):
        views, labels = blobs(count, seed=seed)
        return views | {"logits": views["logits"] + 1.5}, labels

    plain, guided = OODHead.fit(*blobs(300)), OODHead.fit(*blobs(300), unknowns=strange(15, 1))
    assert guided.taught == {"unknown": 15}
    assert auroc(guided, blobs(600, seed=2), strange(600, 3)) > auroc(plain, blobs(600, seed=2), strange(600, 3))


def test_small_boxes_are_not_flagged_for_being_small():
    def boxes(count, seed):
        (views, labels), size = blobs(count, seed=seed), torch.rand(count, 1) * 2 + 2
        return {name: view + torch.randn_like(view) * (4 - size) for name, view in views.items()} | {
            "size": size
        }, labels

    views, labels = boxes(3000, 1)
    flagged = OODHead.fit(*boxes(480, 0))(views, labels).is_ood
    assert flagged[views["size"][:, 0] < 2.5].float().mean() < 0.1  # it would be 0.2 if they took every alarm


def test_a_checkpoint_for_80_classes_stays_under_10_mb(tmp_path):
    sizes = {"logits": 92, "backbone": 2048, "mid": 1024, "encoder": 384}
    OODHead.fit(*blobs(8400, 80, sizes), recipe=quick("encoder", "learn=", "training.steps=1")).save(tmp_path / "flow")
    assert (tmp_path / "flow").stat().st_size < 9e6  # the rest is for the hashes of 50,000 images, and more knots


class TestWithADetector:
    def test_a_detector_and_its_records_give_the_same_head(self, detector, toy_data, tmp_path):
        records = extract(detector, toy_data, tmp_path, split="train", class_names=CLASSES)
        heads = [fit_ood(*each) for each in ((detector, toy_data, None, CLASSES), (records,), (tmp_path,))]
        scores = [head(records.views, records.labels).p_value for head in heads]
        assert torch.equal(scores[0], scores[1])
        assert torch.equal(scores[0], scores[2])
        assert sum(heads[0].info.boxes_per_class) == (records.outcome == Outcome.CORRECT).sum() > 300

    def test_a_folder_without_labels_is_enough(self, detector, toy_data, tmp_path, caplog):
        shutil.copytree(toy_data.parent / "train/images", tmp_path / "photos")
        head = fit_ood(detector, tmp_path / "photos", class_names=CLASSES)
        assert "no labels" in caplog.text
        assert evaluate(extract(detector, toy_data, split="test", class_names=CLASSES), head)["flow"]["auroc"] > 0.8

    def test_unknowns_may_be_a_list_of_photos_or_data_without_a_known_class(self, detector, toy_data):
        strange = load_dataset(toy_data, "test")[1:2]
        strange = replace(strange, class_names=["newt"])
        assert strange[0].class_names[0] == "newt"
        plain, *guided = (
            fit_ood(detector, toy_data, "val", CLASSES, unknowns=each)
            for each in (None, strange, [strange[0].image_path])
        )
        assert [list(head.taught) for head in (plain, *guided)] == [[], ["newt"], ["unknown"]]
        with pytest.raises(OODError, match="Give it to `load_dataset`"):
            fit_ood(detector, load_dataset(toy_data), "train", CLASSES)

    def test_calibrating_on_new_images_reaches_the_wrapped_model(self, detector, toy_data):
        head, image = fit_ood(detector, toy_data, class_names=CLASSES), [torch.rand(3, 64, 96)]
        wrapped = wrap_with_ood(detector, head)
        [before] = wrapped(image)
        head.calibrate(detector, toy_data, split="val")
        assert not torch.equal(wrapped(image)[0]["ood_p_value"], before["ood_p_value"])
        head.calibrate(detector, toy_data, split="val")  # the same site again is fine
        with pytest.raises(OODError, match="70 of the 70 images"):
            head.calibrate(detector, toy_data, split="train")
        with pytest.raises(OODError, match="another detector"):
            head.calibrate(toy_detector(1), toy_data, split="test")

    @pytest.mark.parametrize(
        ("names", "words"),
        [
            (None, "carries no class names"),
            (["cat", "dog"], "3 labels, but 2"),
            (["__background__", "lion", "wolf"], "None of the data's classes"),
            (["__background__", "dog", "cat"], "class order differs"),
            (["cat", "dog", "newt"], "class order differs"),
        ],
    )
    def test_wrong_class_names(self, detector, toy_data, names, words):
        with pytest.raises(OODError, match=words):
            fit_ood(detector, toy_data, class_names=names)

    def test_classes_are_matched_by_name(self, detector, toy_data):
        renamed = load_dataset(toy_data, "train").renamed({"cat": "Wild_Cat"})
        head = fit_ood(detector, renamed, class_names=["__background__", "wild cat", "DOG"])
        assert head.info.boxes_per_class == fit_ood(detector, toy_data, class_names=CLASSES).info.boxes_per_class

    @pytest.mark.parametrize("part", ["", "roi_heads.box_head"])
    def test_training_mode(self, detector, toy_data, part):
        detector.roi_heads.box_head.drop = torch.nn.Dropout().eval()
        detector.get_submodule(part).train()
        with pytest.raises(OODError, match="training mode"):
            fit_ood(detector, toy_data, class_names=CLASSES)
