import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from detector_ood import OODError, evaluate, extract, fit_ood, load_dataset
from detector_ood.core.recipe import VARIANTS
from detector_ood.evaluation import baselines
from detector_ood.evaluation.ensemble import mean_probabilities
from detector_ood.evaluation.open_set import Outcomes
from detector_ood.evaluation.summary import Run, summarise
from detector_ood.records.matching import Outcome
from tests.support import CLASSES, framework, quick, toy_detector


@pytest.fixture(scope="module")
def splits(toy_data):
    return [extract(toy_detector(), toy_data, split=split, class_names=CLASSES) for split in ("train", "val", "test")]


@pytest.fixture(scope="module")
def head(splits):
    return fit_ood(splits[0])


def test_baselines_agree_with_pytorch_ood(splits):
    oracle, (train, _, test) = framework("pytorch_ood.detector"), splits
    logits = test.views["logits"]
    for ours, theirs in [
        (baselines.entropy, oracle.Entropy.score(logits)),
        (lambda *records: special.expit(baselines.class_softmax(*records)), oracle.MaxSoftmax.score(logits[:, 1:])),
        (baselines.max_logit, oracle.MaxLogit.score(logits[:, 1:])),
        (baselines.energy, oracle.EnergyBased.score(logits[:, 1:])),
    ]:
        np.testing.assert_allclose(ours(train, test, 0), -theirs, atol=1e-5)
    np.testing.assert_allclose(
        baselines.softmax(train, test, 0), special.softmax(logits.numpy(), 1)[range(len(test)), test.labels], atol=1e-6
    )


def test_baselines_agree_with_scikit_learn(splits):
    train, _, test = splits
    x, y = train.views["logits"].double().numpy(), test.views["logits"].double().numpy()
    means = {label: x[train.labels == label].mean(0) for label in (1, 2)}
    shared = EmpiricalCovariance(assume_centered=True).fit(x - np.array([means[label] for label in train.labels]))
    nearest = np.min([shared.mahalanobis(y - mean) for mean in means.values()], axis=0)
    np.testing.assert_allclose(baselines.mahalanobis(train, test, 0), -nearest, rtol=1e-4)
    relative = EmpiricalCovariance().fit(x).mahalanobis(y) - nearest
    np.testing.assert_allclose(baselines.relative_mahalanobis(train, test, 0), relative, atol=1e-2, rtol=1e-4)
    distances, _ = (
        NearestNeighbors(n_neighbors=5, metric="cosine").fit(train.views["backbone"]).kneighbors(test.views["backbone"])
    )
    np.testing.assert_allclose(baselines.neighbours(train, test, 0), 1 - distances[:, -1], atol=1e-5)


def test_gmmdet_recovers_a_known_mixture(splits):
    centres, rows = np.array([[0, 0, 0], [9, 0, 0], [0, 9, 0]]), np.zeros(3000, int)
    train = replace(splits[0][rows], views={"logits": torch.randn(3000, 3) + torch.tensor(centres).repeat(1000, 1)})
    truth = np.log(np.mean([stats.multivariate_normal(centre).pdf(train.views["logits"]) for centre in centres], 0))
    assert abs(baselines.gmmdet(train, train, 0) - truth).mean() < 0.1


def test_an_ensemble_averages_overlapping_boxes_and_counts_a_miss_as_background(splits):
    test = splits[2][np.unique(splits[2].image, return_index=True)[1]]
    other = replace(test, views={"logits": test.views["logits"].flip(1)})[np.arange(len(test) - 1, 0, -1)]
    expected = test.views["logits"].softmax(1)[:, 1:].double()
    expected[1:] += test.views["logits"].flip(1).softmax(1)[1:, 1:]
    torch.testing.assert_close(mean_probabilities(test, [other]), expected / 2, atol=1e-6, rtol=0)
    with pytest.raises(OODError, match="same split"):
        mean_probabilities(test, [splits[1]])


def test_all_methods_in_one_table(splits, head):
    train, _, test = splits
    result = evaluate(
        test, head, train=train, methods=["all"], ensemble=[test], seeds=2, variant_recipe=quick("paper"), resamples=30
    )
    assert list(result.methods)[-8:] == [*VARIANTS, "default"]
    assert len(result.methods) == 21
    assert result["ensemble_entropy"]["auroc"] == pytest.approx(result["entropy"]["auroc"], abs=0.02)
    assert result["crsb_ib"].figures["auroc"].spread > 0
    counted = test[np.isin(test.outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    scores, familiar = head(counted.views, counted.labels), counted.outcome == Outcome.CORRECT
    assert result["flow"]["auroc"] == pytest.approx(roc_auc_score(familiar, scores.log_likelihood))
    assert result["flow"]["unknown_passed"] == (~scores.is_ood[~familiar]).sum()
    stored = json.loads(result.to_json())
    assert stored["methods"]["flow"]["figures"]["auroc"]["mean"] == result["flow"]["auroc"]
    assert f"{familiar.sum()} correct and {(~familiar).sum()} unknown" in str(result)


def test_intervals_resample_images_not_boxes(splits):
    test = splits[2][np.isin(splits[2].outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    repeated = np.tile(np.arange(len(test)), 10)
    once, tenfold = (
        summarise([Run(each.scores)], Outcomes.of(each), CLASSES, 200).figures["auroc"]
        for each in (test, test[repeated])
    )
    assert once.interval[0] < once.mean < once.interval[1]
    assert tenfold.interval == pytest.approx(once.interval)


def test_the_scene_alone_gives_away_unknowns_that_have_photos_of_their_own(splits, head):
    """The toy data's unknowns lie in striped photos, and no photo has both kinds."""
    for train in (splits[0], None):
        result = evaluate(splits[2], head, train=train, resamples=0)
        assert list(result.methods) == ["flow", "softmax", "class_softmax", "scene"]
        assert result["scene"]["auroc"] > 0.9
        assert "within_photo_auroc" not in result["scene"].figures
        assert len(np.unique(result.runs["scene"].scores)) <= len(splits[2].image_ids)
    assert str(result).startswith("What you get at a false-alarm rate of 0.05")


def test_objects_are_counted_whether_boxed_or_not(splits, head, toy_data):
    labelled = sum(each.class_names.count("newt") for each in load_dataset(toy_data, "test"))
    test = splits[2][splits[2].image != 1]  # as if nothing had been found in one photo
    lost = load_dataset(toy_data, "test")[1].class_names.count("newt")
    full, part = (evaluate(each, head, resamples=0)["flow"]["objects_boxed"] * labelled for each in (splits[2], test))
    assert lost > 0
    assert 0 < full - part <= lost + 1e-6
    assert full == pytest.approx(round(full))


def test_two_separate_data_sets(splits, head):
    _, val, test = splits
    result = evaluate(val, head, unfamiliar=test)
    assert (result.counts["correct"], result.counts["unknown"]) == (val.counts()["correct"], len(test))


def test_non_finite_boxes_are_counted_and_rank_last(splits, head):
    test = splits[2][np.arange(len(splits[2]))]
    test.views["logits"][np.flatnonzero(test.outcome == Outcome.UNKNOWN)] = float("nan")
    result = evaluate(test, head, train=splits[0], methods=["entropy", "gmmdet"])
    assert [each["auroc"] for each in result.methods.values()] == [1, 1, 1]
    assert f"{test.counts()['unknown']} boxes have non-finite" in " ".join(str(result).split())


def test_what_would_give_a_wrong_figure_is_refused(splits, head, toy_data):
    train, val, test = splits
    foreign = replace(
        test, detector=extract(toy_detector(1), toy_data.parent / "val/images/0.png", class_names=CLASSES).detector
    )
    for arguments, options, words in [
        ((val, head), {}, "0 unknown detections"),
        ((train.join(test), head), {}, "70 of the 94 images of the test records also went into the head"),
        ((test,), {"train": test, "methods": ["gmmdet"]}, "also went into the training records"),
        ((foreign, head), {}, "another detector"),
        ((foreign,), {"train": train, "methods": ["gmmdet"]}, "another detector"),
        ((test,), {"methods": ["gmmdet"]}, "has to be fitted"),
        ((test,), {"methods": ["magic"]}, "no method 'magic'"),
    ]:
        with pytest.raises(OODError, match=words):
            evaluate(*arguments, **options)
