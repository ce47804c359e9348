"""Each term against scikit-learn or a direct formula."""

import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf

from detector_ood.fitting.boxes import Boxes
from detector_ood.fitting.view import fit_view
from detector_ood.head.terms import prepared
from detector_ood.recipe import Recipe
from tests.support import blobs

TERMS = ["gaussian", "contrast", "neighbour", "direction"]


def mahalanobis(offsets, covariance):
    return np.einsum("...i,ij,...j", offsets, np.linalg.inv(covariance), offsets)


@pytest.mark.parametrize("count", [90, 450], ids=["few prototypes", "many"])
def test_terms_match_their_definitions(count):
    (views, labels), (others, other_labels) = (
        blobs(count, sizes={"logits": 10}),
        blobs(12, sizes={"logits": 10}, seed=1),
    )
    views["logits"] *= torch.linspace(1, 2, 10)
    model = fit_view("logits", Boxes(views, labels, torch.arange(count)), 3, TERMS, Recipe(), 0)
    gaussian, contrast, neighbour, direction = (
        each[:, 0] for each in model.compile(TERMS)(others["logits"], other_labels)
    )

    x, test, centre = (
        views["logits"].double().numpy(),
        others["logits"].double().numpy(),
        views["logits"].mean(0).numpy(),
    )
    means = np.stack([x[labels == label].mean(0) for label in range(3)])
    shared = LedoitWolf(assume_centered=True).fit(x - means[labels]).covariance_
    own = mahalanobis(test - means[other_labels], shared)
    np.testing.assert_allclose(gaussian, -np.log(own), atol=1e-3)
    overall = mahalanobis(test - centre, shared + np.cov(means.T, bias=True))
    np.testing.assert_allclose(contrast, np.arcsinh(overall - own), atol=1e-3)

    within = np.cov((x - means[labels]).T, bias=True)
    soft, same_class = within + 2 * np.trace(within) / 10 * np.eye(10), (other_labels[:, None] == labels).numpy()
    distances = mahalanobis(test[:, None] - x, soft)
    np.testing.assert_allclose(neighbour, -np.log(np.where(same_class, distances, np.inf).min(1)), atol=2e-3)
    lengths = np.sqrt(np.outer(mahalanobis(test - centre, soft), mahalanobis(x - centre, soft)))
    cosines = (test - centre) @ np.linalg.inv(soft) @ (x - centre).T / lengths
    np.testing.assert_allclose(direction, np.where(same_class, cosines, -1).max(1), atol=1e-3)


@pytest.mark.parametrize("term", ["gaussian", "neighbour"])
def test_what_lies_off_the_subspace_counts(term):
    views, labels = blobs(150, sizes={"backbone": 400})
    model = fit_view("backbone", Boxes(views, labels, torch.arange(150)), 3, TERMS, Recipe(), 0)
    x, axes, step = prepared("backbone", views["backbone"]), model.tensors["axes"].float(), torch.randn(400)
    step -= step @ axes.T @ axes
    near, far = (model.compile([term])(x + length * step / step.norm(), labels)[0] for length in (0, 1))
    assert (far < near - 1).all()
