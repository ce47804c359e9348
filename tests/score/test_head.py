import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from detector_ood import OODError, OODHead
from detector_ood.core.recipe import Recipe
from tests.support import blobs, quick

RECIPES = {"paper": quick("paper"), "default": quick("default"), "spline": quick("paper", "flow.architecture=nsf")}


@pytest.fixture(scope="module", params=RECIPES)
def head(request):
    views, labels = blobs(1800)
    return OODHead.fit(views, labels, torch.arange(1800) // 6, RECIPES[request.param])


def test_familiar_boxes_are_flagged_at_the_rate_asked_for_and_strange_ones_always(head):
    for rate in (0.02, 0.05, 0.2):
        assert head(*blobs(6000, seed=1), rate).is_ood.float().mean() == pytest.approx(rate, rel=0.45)
    assert head(*blobs(300, seed=2, shift=6)).is_ood.float().mean() > 0.97


def test_many_boxes_get_the_scores_that_they_get_alone(head):
    views, labels = blobs(2500, seed=1, shift=0.5)
    alone = head({name: view[-3:] for name, view in views.items()}, labels[-3:])
    torch.testing.assert_close(head(views, labels).log_likelihood[-3:], alone.log_likelihood, atol=1e-3, rtol=1e-4)


def test_the_score_is_an_ordinary_module(head):
    views, labels = blobs(20, seed=1)
    expected = head.score(views, labels)
    other = OODHead.fit(*blobs(600, seed=9), recipe=head.info.recipe).score
    other.load_state_dict(head.score.state_dict())
    for score in (other, pickle.loads(pickle.dumps(head.score)), copy.deepcopy(head.score).train()):
        torch.testing.assert_close(score(views, labels), expected, atol=0, rtol=0)
    precise = {name: view.double().requires_grad_() for name, view in views.items()}
    total, _, _ = other.double()(precise, labels)
    torch.testing.assert_close(total.float(), expected[0], atol=1e-3, rtol=1e-4)
    assert torch.autograd.grad(total.sum(), precise["logits"])[0].any()


def test_the_paper_recipe_gives_equation_7():
    views, labels = blobs(300)
    head = OODHead.fit(views, labels, recipe=RECIPES["paper"])
    z, log_det = head.score.sum.views[0].terms.likelihood.flow.to_latent(views["logits"])
    expected = head.score.sum.views[0].terms.likelihood.flow.base(z).exp().sum(1).log() + log_det
    torch.testing.assert_close(head(views, labels).log_likelihood, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [1e6, -1e6, 1e30, float("inf"), float("nan")])
def test_a_wild_box_is_finite_and_flagged_and_spares_the_others(head, value):
    views, labels = blobs(5, seed=3)
    before = head(views, labels)
    views["logits"][2, 1] = value
    after = head(views, labels)
    assert after.log_likelihood.isfinite().all()
    assert after.is_ood[2]
    torch.testing.assert_close(after.log_likelihood[[0, 1, 3, 4]], before.log_likelihood[[0, 1, 3, 4]])
    torch.testing.assert_close(sum(after.shares().values()), torch.ones(5))


def test_any_number_and_kind_of_boxes(head):
    views, labels = blobs(4)
    assert len(head(*blobs(0)).is_ood) == 0
    as_numpy = {name: view.double().numpy() for name, view in views.items()}
    with torch.autocast("cpu"):
        assert torch.equal(head(as_numpy, labels.tolist()).log_likelihood, head(views, labels).log_likelihood)


def test_a_checkpoint_gives_identical_scores_in_a_new_process(head, tmp_path):
    views, labels = blobs(50, seed=4)
    head.save(tmp_path / "flow.safetensors")
    save_file(views | {"labels": labels}, tmp_path / "in.safetensors")
    program = """
import sys
import torch
from safetensors.torch import load_file
from detector_ood import OODHead
state, inputs = torch.get_rng_state(), load_file("in.safetensors")
scores = OODHead.load("flow.safetensors")(inputs, inputs["labels"])
assert torch.equal(state, torch.get_rng_state())
assert not [name for name in sys.modules if name.startswith(("detector_ood.capture", "detector_ood.data", "onnx"))]
print([scores.log_likelihood.tolist(), scores.p_value.tolist()])
"""
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    scores = head(views, labels)
    assert json.loads(output.stdout) == [scores.log_likelihood.tolist(), scores.p_value.tolist()]


@pytest.mark.parametrize("count", [0, 1, 700])
def test_the_onnx_file_agrees_with_torch(head, tmp_path, count):
    if head.info.recipe.flow.architecture == "nsf":
        with pytest.raises(OODError, match="spline"):
            head.export_onnx(tmp_path / "flow.onnx")
        return
    head.export_onnx(tmp_path / "flow.onnx", false_alarm_rate=0.3)
    onnx.checker.check_model(tmp_path / "flow.onnx", full_check=True)
    views, labels = blobs(count, seed=5)
    views = {name: views[name] for name in head.info.view_sizes}
    inputs = {name: values.numpy() for name, values in (views | {"labels": labels}).items()}
    total, p_value, is_ood, _ = onnxruntime.InferenceSession(tmp_path / "flow.onnx").run(None, inputs)
    expected = head.score(views, labels)
    np.testing.assert_allclose(total, expected[0], atol=1e-3)
    np.testing.assert_allclose(p_value, expected[1], atol=0.01)
    assert is_ood.tolist() == (p_value <= np.float32(0.3)).tolist()


def test_the_onnx_file_flags_a_box_that_is_not_finite(tmp_path):
    OODHead.fit(*blobs(90)).export_onnx(tmp_path / "flow.onnx")  # with so few, each box fetches its own prototypes
    views, labels = blobs(3, seed=5)
    views["mid"][1, 0], views["backbone"][2, 0] = float("nan"), float("inf")
    inputs = {name: values.numpy() for name, values in (views | {"labels": labels}).items()}
    session = onnxruntime.InferenceSession(tmp_path / "flow.onnx")
    assert (session.run(["ood_log_likelihood"], inputs)[0] == np.float32(-1e30)).tolist() == [False, True, True]
    assert session.run(["is_ood"], {name: values[:0] for name, values in inputs.items()})[0].shape == (0,)


def test_calibrating_restores_the_rate_at_a_new_site_without_refitting(head, tmp_path):
    head.save(tmp_path / "flow.safetensors")
    head, site = OODHead.load(tmp_path / "flow.safetensors"), blobs(3000, seed=6, shift=0.8)
    before = head(*site)
    after = head.calibrate(*blobs(600, seed=7, shift=0.8))(*site)
    assert before.is_ood.float().mean() > 0.1
    assert after.is_ood.float().mean() == pytest.approx(0.05, abs=0.025)
    assert torch.equal(before.log_likelihood, after.log_likelihood)


def test_shares_name_the_view_that_is_strange():
    head = OODHead.fit(*blobs(300), recipe=Recipe(terms={name: {"gaussian": 1} for name in blobs(0)[0]}))
    for name in ("logits", "backbone", "mid"):
        views, labels = blobs(30, seed=8)
        views[name] = 5 * torch.randn_like(views[name])
        scores = head(views, labels)
        assert scores.shares()[name].mean() > 0.6
        torch.testing.assert_close(scores.parts.sum(1), scores.log_likelihood)


def test_wrong_calls_are_named(head):
    views, labels = blobs(4)
    for arguments, words in [
        (({"head": views["logits"]}, labels), "'logits' is missing"),
        ((views, labels[:3]), "a row for each label"),
        ((views, labels - 1), "from 0 up"),
        ((views, labels, 5), "between 0 and 1"),
        ((views, labels, 1e-5), "needs 99,999 held-out boxes"),
    ]:
        with pytest.raises(OODError, match=words):
            head(*arguments)


class TestCheckpointFaults:
    @pytest.fixture
    def path(self, tmp_path):
        OODHead.fit(*blobs(60)).save(tmp_path / "flow.safetensors")
        return tmp_path / "flow.safetensors"

    def test_missing(self, tmp_path):
        with pytest.raises(OODError, match=r"does not exist.*fit"):
            OODHead.load(tmp_path / "nothing.safetensors")

    @pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
    def test_truncated(self, path, share):
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(OODError, match="truncated"):
            OODHead.load(path)

    def test_flipped_bits(self, path):
        path.write_bytes(path.read_bytes()[:-900] + bytes(range(100)) + path.read_bytes()[-800:])
        with pytest.raises(OODError, match="damaged"):
            OODHead.load(path)

    def test_newer(self, path):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() | {"detector_ood": '{"format_version": 99}'}
        save_file(load_file(path), path.with_name("new"), metadata)
        with pytest.raises(OODError, match="format version 99, newer"):
            OODHead.load(path.with_name("new"))

    def test_a_pickle_is_not_run(self, tmp_path):
        class Payload:
            def __reduce__(self):
                return (tmp_path / "ran").touch, ()

        torch.save(Payload(), tmp_path / "flow.pt")
        with pytest.raises(OODError, match="not a checkpoint"):
            OODHead.load(tmp_path / "flow.pt")
        assert not (tmp_path / "ran").exists()

    def test_a_detectors_weights_are_neither_read_nor_replaced(self, path):
        save_file({"weight": torch.ones(2)}, weights := path.with_name("weights.safetensors"))
        with pytest.raises(OODError, match="not a head"):
            OODHead.load(weights)
        with pytest.raises(OODError, match="would be lost"):
            OODHead.load(path).save(weights)
        assert list(load_file(weights)) == ["weight"]
