"""One contract for every file in `detector_ood/terms`. A new term needs only its formula added here."""

import io
import math

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import special
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import Ridge
from torch.autograd.functional import jacobian

from detector_ood import OODHead
from detector_ood.core.boxes import Boxes
from detector_ood.core.logits import LogitLayout
from detector_ood.core.recipe import Recipe
from detector_ood.core.vocabulary import Vocabulary
from detector_ood.fitting.fit import Material, fit_checkpoint
from detector_ood.score.view_terms import ViewTerms
from detector_ood.terms import NAMES, term_class
from detector_ood.terms.parts.term import Setting
from tests.support import blobs, quick

SIZE, CLASSES = 10, 3
RECIPE = quick("default", "subspace=4", "rank=256")
LAYOUT = LogitLayout(1, SIZE, SIZE - 1, "sigmoid")  # objectness, then nine classes, of which the first three have boxes
WORDS = torch.nn.functional.normalize(torch.randn(12, SIZE, generator=torch.Generator().manual_seed(0)))
VOCABULARY = Vocabulary(list("abcdefghijkl"), WORDS, 1.0, torch.arange(9), everyday=8)
VIEWS = {"word": "encoder", "misnomer": "encoder", "level": "support"}  # the others are tried on the logits


def boxes(count, seed=0):
    views, labels = blobs(count, CLASSES, {"logits": SIZE}, seed)
    values = views["logits"] * torch.linspace(1, 2, SIZE) / 3 + 1
    return values + 5 * torch.eye(SIZE)[labels + 1], labels


def strange_boxes(count, seed):
    values, labels = boxes(count, seed)
    return (values + values.roll(1, 0)) / 2 + torch.randn(
        values.shape, generator=torch.Generator().manual_seed(seed)
    ) - 2, labels


def fitted(name, values, labels, view=None, layout=LAYOUT):
    view = view or VIEWS.get(name, "logits")
    terms, classes = ViewTerms(view, [name], RECIPE), torch.arange(SIZE).clamp(max=CLASSES)
    others = strange_boxes(40, seed=7) if values.shape[1] == SIZE else (values[:0], labels[:0])
    good, bad = (Boxes({view: x}, y, torch.arange(len(y))) for x, y in ((values, labels), others))
    with torch.no_grad():
        terms.fit(good, bad, Setting(classes, len(good), len(bad), layout, VOCABULARY))
    return terms


def scored(terms, values, labels):
    return terms(terms.read(values, labels, labels.clamp(max=CLASSES)))[0]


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

    def _rivals(self, logits, labels):
        """The class logits less the box's own, which is minus infinity."""
        own = np.eye(SIZE - 1, dtype=bool)[labels]
        return logits[:, 1:] - logits[:, 1:][own][:, None], own

    def margin(self):
        gaps, own = self._rivals(self.test, self.test_labels)
        return -special.logsumexp(np.where(own, -np.inf, gaps), 1)

    def rivals(self):
        (seen, _), (gaps, own) = self._rivals(self.x, self.labels), self._rivals(self.test, self.test_labels)
        means = np.stack([seen[self.labels == label].mean(0) for label in range(CLASSES)])
        squares, count = (seen - means[self.labels]) ** 2, len(seen) / CLASSES
        variances = [(squares[self.labels == y].sum(0) + 5 * squares.mean(0)) / (count + 5) for y in range(CLASSES)]
        unusual = (gaps - means[self.test_labels]) / np.sqrt(variances)[self.test_labels]
        return -special.logsumexp(np.where(own, -np.inf, 3 * unusual), 1) / 3

    def certainty(self):
        rows = range(len(self.test))
        confidence = special.expit(self.test[:, 0]) * special.expit(self.test[rows, self.test_labels + 1])
        return special.log_softmax(self.test[:, 1:], 1)[rows, self.test_labels] + np.log(confidence) / 4

    def level(self):
        return self.test.mean(1)

    def stand_in(self):
        values, labels = (each.numpy() for each in strange_boxes(40, seed=7))
        good, bad = self.x - self.means[self.labels], values - self.means[labels]
        weights = [0.5 / len(good)] * len(good) + [0.5 / len(bad)] * len(bad)
        ridge = Ridge(0.03 * (good**2).sum(1).mean()).fit([*good, *bad], [1] * len(good) + [-1] * len(bad), weights)
        return self.offsets @ ridge.coef_

    def beliefs(self):
        seen, belief = (special.softmax(each @ WORDS.numpy().T / 2, 1) for each in (self.x, self.test))
        suits = np.stack([seen[self.labels == label].mean(0) for label in range(CLASSES)])
        suits = np.maximum(suits / suits.max(1, keepdims=True), np.eye(CLASSES, len(WORDS)))
        return belief, suits[self.test_labels]

    def word(self):
        return np.log(np.prod(self.beliefs(), 0).sum(1))

    def misnomer(self):
        belief, suits = self.beliefs()
        return -np.maximum((belief * (1 - suits)).max(1) - 1 / 3, 0)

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
        np.testing.assert_allclose(scored(terms, *test), getattr(Formulas(train, test, terms), name)(), atol=2e-3)

    def test_its_file_gives_the_formula_and_the_source(self, name):
        summary, formula, *source = __import__(term_class(name).__module__, fromlist=["_"]).__doc__.split("\n\n")
        assert summary
        assert formula.startswith("    ")
        assert source

    def test_familiar_boxes_score_higher_than_those_of_another_class_or_far_away(self, name):
        terms, (values, labels) = fitted(name, *boxes(300)), boxes(90, seed=1)
        strange, _ = strange_boxes(90, seed=2)
        gaps = scored(terms, values, labels)[:, None] - scored(terms, strange, labels)
        assert (gaps > 0).sum() > 4 * (gaps < 0).sum()

    def test_any_number_of_boxes_of_any_class_each_by_itself(self, name):
        terms, (values, _) = fitted(name, *boxes(90)), boxes(8, seed=1)
        classes = torch.arange(8) + 2
        together = scored(terms, values, classes)
        assert together.isfinite().all()
        torch.testing.assert_close(scored(terms, values[3:4], classes[3:4]), together[3:4], atol=1e-4, rtol=1e-4)
        assert scored(terms, values[:0], classes[:0]).shape == (0,)

    def test_it_is_seeded_and_its_state_dict_is_all_that_it_needs(self, name):
        test, terms, empty = (
            boxes(9, seed=1),
            fitted(name, *boxes(90)),
            ViewTerms(VIEWS.get(name, "logits"), [name], RECIPE),
        )
        torch.save(terms.state_dict(), file := io.BytesIO())
        empty.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for other in (empty, fitted(name, *boxes(90))):
            assert torch.equal(scored(other, *test), scored(terms, *test))

    def test_a_recipe_can_name_it_and_it_exports(self, name, tmp_path):
        view, names = VIEWS.get(name, "logits"), list("abcdefghi")
        good, bad = (Boxes({view: x}, y, torch.arange(len(y))) for x, y in (boxes(510), strange_boxes(40, 7)))
        recipe = Recipe(terms={view: {name: 1}}, flow=RECIPE.flow, training=RECIPE.training)
        head = OODHead(fit_checkpoint(Material(good, names, bad, vocabulary=VOCABULARY), recipe, seed=0))
        assert head.score.sum.terms == {view: [name]}
        head.export_onnx(tmp_path / "head.onnx")
        values, labels = boxes(7, seed=1)
        inputs = {view: values.numpy(), "labels": labels.numpy()}
        [exported] = onnxruntime.InferenceSession(tmp_path / "head.onnx").run(["ood_log_likelihood"], inputs)
        np.testing.assert_allclose(exported, head({view: values}, labels).log_likelihood, atol=1e-3)


def test_certainty_reads_a_softmax_detectors_confidence():
    (values, labels), layout = boxes(30), LAYOUT._replace(activation="softmax")
    own = [each[range(30), labels] for each in (values[:, 1:].log_softmax(1), values.log_softmax(1)[:, 1:])]
    torch.testing.assert_close(
        scored(fitted("certainty", values, labels, layout=layout), values, labels), own[0] + own[1] / 4
    )


def test_a_class_without_boxes_is_judged_by_its_name_only_if_that_is_an_everyday_word():
    terms, values = fitted("word", *boxes(90)), 40 * WORDS[[5, 10]]
    everyday, meaningless = (scored(terms, values, torch.full((2,), label)) for label in (5, 8))
    assert everyday[0] > everyday[1] + 5
    torch.testing.assert_close(meaningless, torch.zeros(2))


@pytest.mark.parametrize("name", ["gaussian", "neighbour", "flow"])
def test_what_lies_off_the_subspace_counts(name):
    views, labels = blobs(150, sizes={"backbone": 400})
    terms = fitted(name, views["backbone"], labels, "backbone")
    x, axes, step = torch.nn.functional.normalize(views["backbone"]), terms.subspace.axes.float(), torch.randn(400)
    step -= step @ axes.T @ axes
    near, far = (scored(terms, x + length * step / step.norm(), labels) for length in (0, 1))
    assert (far < near - 1).all()
