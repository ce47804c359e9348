"""One contract for every file in `detector_ood/terms`. A new term needs only its formula added here."""

import io
import math

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.covariance import LedoitWolf
from torch.autograd.functional import jacobian

from detector_ood import OODHead
from detector_ood.core.boxes import Boxes
from detector_ood.core.recipe import Recipe
from detector_ood.score.view_terms import ViewTerms
from detector_ood.terms import NAMES, term_class
from tests.support import blobs, quick

SIZE, CLASSES = 10, 3
RECIPE = quick("default", "subspace=4")


def boxes(count, seed=0, shift=0.0):
    views, labels = blobs(count, CLASSES, {"logits": SIZE}, seed, shift)
    return views["logits"] * torch.linspace(1, 2, SIZE), labels


def fitted(name, values, labels, view="logits"):
    terms = ViewTerms(view, [name], RECIPE)
    with torch.no_grad():
        terms.fit(Boxes({view: values}, labels, torch.arange(len(labels))), CLASSES, seed=0)
    return terms


def mahalanobis(offsets, covariance):
    return np.einsum("...i,ij,...j", offsets, np.linalg.inv(covariance), offsets)


def equation_7(flow, points):
    """With the Jacobian from autograd."""
    points = torch.as_tensor(points).float()
    log_dets = [jacobian(lambda u: flow.to_latent(u[None])[0][0], point).slogdet()[1] for point in points]
    return (flow.base(flow.to_latent(points)[0]).exp().sum(1).log() + torch.stack(log_dets)).numpy()


class Formulas:
    """Each term in NumPy and scikit-learn, as its file's docstring prints it."""

    def __init__(self, train, test, terms):
        (self.x, self.labels), (self.test, self.test_labels) = (
            [each.numpy() for each in pair] for pair in (train, test)
        )
        self.terms, self.x = terms, self.x.astype(float)
        self.means = np.stack([self.x[self.labels == label].mean(0) for label in range(CLASSES)])
        residuals = self.x - self.means[self.labels]
        self.covariance = LedoitWolf(assume_centered=True).fit(residuals).covariance_
        within = np.cov(residuals.T, bias=True)
        self.soft = within + 2 * np.trace(within) / SIZE * np.eye(SIZE)
        self.offsets = self.test - self.means[self.test_labels]
        self.same_class = self.test_labels[:, None] == self.labels

    def gaussian(self):
        return -np.log(mahalanobis(self.offsets, self.covariance))

    def contrast(self):
        overall = mahalanobis(self.test - self.x.mean(0), self.covariance + np.cov(self.means.T, bias=True))
        return np.arcsinh(overall - mahalanobis(self.offsets, self.covariance))

    def neighbour(self):
        return -np.log(np.where(self.same_class, mahalanobis(self.test[:, None] - self.x, self.soft), np.inf).min(1))

    def direction(self):
        test, x = self.test - self.x.mean(0), self.x - self.x.mean(0)
        lengths = np.sqrt(np.outer(mahalanobis(test, self.soft), mahalanobis(x, self.soft)))
        return np.where(self.same_class, test @ np.linalg.inv(self.soft) @ x.T / lengths, -1).max(1)

    def likelihood(self):
        return equation_7(self.terms.terms.likelihood.flow, self.test)

    def flow(self):
        variances, axes = np.linalg.eigh(self.covariance)
        axes *= np.sign((self.terms.subspace.axes.numpy().T * axes).sum(0))  # an axis may point either way
        whitened = self.offsets @ axes / np.sqrt(variances)
        peak = math.log(CLASSES) - 2 * math.log(2 * math.pi)
        distance = -2 * (equation_7(self.terms.terms.flow.flow, whitened[:, -4:]) - peak)
        return -np.arcsinh(4 / SIZE * (distance + (whitened[:, :-4] ** 2).sum(1)))


@pytest.mark.parametrize("name", NAMES)
class TestEveryTerm:
    @pytest.mark.parametrize("count", [90, 450])  # few prototypes are searched in another way than many
    def test_it_matches_its_formula(self, name, count):
        train, test = boxes(count), boxes(12, seed=1)
        terms = fitted(name, *train)
        np.testing.assert_allclose(terms(*test)[0], getattr(Formulas(train, test, terms), name)(), atol=2e-3)

    def test_its_file_gives_the_formula_and_the_source(self, name):
        summary, formula, *source = __import__(term_class(name).__module__, fromlist=["_"]).__doc__.split("\n\n")
        assert summary
        assert formula.startswith("    ")
        assert source

    def test_familiar_boxes_score_higher_than_those_of_another_class_or_far_away(self, name):
        terms, (values, labels) = fitted(name, *boxes(300)), boxes(90, seed=1)
        strange = (values + values.roll(1, 0)) / 2 + 3 * torch.randn_like(values)
        assert (terms(values, labels)[0][:, None] > terms(strange, labels)[0]).float().mean() > 0.8

    def test_any_number_of_boxes_of_any_class_each_by_itself(self, name):
        terms, (values, _) = fitted(name, *boxes(90)), boxes(8, seed=1)
        classes = torch.arange(8) % (CLASSES + 1)
        [together] = terms(values, classes)
        assert together.isfinite().all()
        torch.testing.assert_close(terms(values[3:4], classes[3:4])[0], together[3:4], atol=1e-4, rtol=1e-4)
        assert terms(values[:0], classes[:0])[0].shape == (0,)

    def test_it_is_seeded_and_its_state_dict_is_all_that_it_needs(self, name):
        test, terms, empty = boxes(9, seed=1), fitted(name, *boxes(90)), ViewTerms("logits", [name], RECIPE)
        torch.save(terms.state_dict(), file := io.BytesIO())
        empty.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for other in (empty, fitted(name, *boxes(90))):
            assert torch.equal(other(*test)[0], terms(*test)[0])

    def test_a_recipe_can_name_it_and_it_exports(self, name, tmp_path):
        values, labels = boxes(510)
        recipe = Recipe(terms={"logits": {name: 1}}, flow=RECIPE.flow, training=RECIPE.training)
        head = OODHead.fit({"logits": values}, labels, recipe=recipe)
        assert head.score.sum.terms == {"logits": [name]}
        head.export_onnx(tmp_path / "head.onnx")
        values, labels = boxes(7, seed=1)
        inputs = {"logits": values.numpy(), "labels": labels.numpy()}
        [exported] = onnxruntime.InferenceSession(tmp_path / "head.onnx").run(["ood_log_likelihood"], inputs)
        np.testing.assert_allclose(exported, head({"logits": values}, labels).log_likelihood, atol=1e-3)


@pytest.mark.parametrize("name", ["gaussian", "neighbour", "flow"])
def test_what_lies_off_the_subspace_counts(name):
    views, labels = blobs(150, sizes={"backbone": 400})
    terms = fitted(name, views["backbone"], labels, "backbone")
    x, axes, step = torch.nn.functional.normalize(views["backbone"]), terms.subspace.axes.float(), torch.randn(400)
    step -= step @ axes.T @ axes
    near, far = (terms(x + length * step / step.norm(), labels)[0] for length in (0, 1))
    assert (far < near - 1).all()
