"""The recipe `words`, with SigLIP and a trained YOLO on the wildlife."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, OODHead, discover, evaluate, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.vocabulary import vocabulary_for
from detector_ood.core.recipe import load_recipe
from detector_ood.data import read_image
from detector_ood.records.matching import Outcome
from tests.support import framework, picture, run

transformers, general = framework("transformers"), framework("utils.general")
SPEC = load_recipe("words").encoder


@pytest.fixture(scope="module")
def yolo(shared):
    return runpy.run_path(str(shared / "detectors/coco_yolov5n.py"))["build"]()


@pytest.fixture(scope="module")
def records(yolo, shared):
    train, test = (load_dataset(shared / f"data/wildlife/instances_{split}.json") for split in ("train", "test"))
    return [extract(yolo, data, recipe="words", altered_images=0) for data in (train[::5], test[::14])]


@pytest.fixture(scope="module")
def checkpoint(records, tmp_path_factory):
    fit_ood(records[0], recipe="words").save(path := tmp_path_factory.mktemp("words") / "flow.safetensors")
    return path


def test_crops_and_words_give_siglips_own_logits():
    model, processor = (
        kind.from_pretrained(SPEC.name) for kind in (transformers.AutoModel, transformers.AutoProcessor)
    )
    image, vocabulary = picture(3, (224, 224)), vocabulary_for(SPEC, ["Cat", "defect_3"])
    inputs = processor(
        image, ["a photo of a cat.", "a photo of a defect 3."], padding="max_length", return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(**inputs).logits_per_image - model.logit_bias
    view = Encoder(structs.replace(SPEC, crop_size=224))([(to_tensor(image), torch.tensor([[0.0, 0, 224, 224]]))])
    torch.testing.assert_close(
        view @ vocabulary.vectors[vocabulary.own].T * vocabulary.sharpness, expected, atol=0.5, rtol=0
    )
    assert (vocabulary.own < vocabulary.everyday).tolist() == [True, False]


def test_a_rhino_called_elephant_is_flagged_and_named(records, checkpoint):
    test = records[1]
    names, truths = np.array(test.detector.class_names)[test.labels], np.array(test.truth_names)[test.truth]
    scores, rhinos = OODHead.load(checkpoint)(test.views, test.labels), (names == "elephant") & (truths == "rhino")
    assert rhinos.sum() >= 5
    assert scores.is_ood[rhinos].float().mean() > 0.7
    assert (scores.looks_like[rhinos] == "rhinoceros").mean() > 0.7
    assert scores.is_ood[test.outcome == Outcome.CORRECT].float().mean() < 0.15


def test_names_that_mean_nothing_do_no_harm(records, checkpoint):
    names = [f"defect_{label}" for label in range(80)]
    head = fit_ood(
        replace(records[0], detector=structs.replace(records[0].detector, class_names=names)), recipe="words"
    )
    named, nameless = (evaluate(records[1], each, resamples=0)["flow"] for each in (checkpoint, head))
    assert nameless["correct_flagged"] <= named["correct_flagged"] + 0.05
    assert nameless["same_class_auroc"] > named["same_class_auroc"] - 0.05


@torch.no_grad()
def test_the_model_runs_only_on_judged_boxes_in_doubt_and_needs_no_text_side(yolo, records, checkpoint, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: pytest.fail("text was read"))
    wrapped, crops, asked, spared, weak = wrap_with_ood(yolo, checkpoint), [], 0, 0, 0
    wrapped.ood_scorer.encoder.model.vision_model.embeddings.register_forward_hook(
        lambda *call: crops.append(len(call[2]))
    )
    test, head = records[1], OODHead.load(checkpoint)
    for image in np.unique(test.image[test.outcome == Outcome.CORRECT])[:6]:
        padded = framework("utils.datasets").letterbox(np.asarray(read_image(test.image_paths[image])), 640)[0]
        [kept], [scores] = wrapped.run_nms(general.non_max_suppression, wrapped(to_tensor(padded)[None])[0], 0.05)
        own = test[test.image == image]
        assert torch.equal(scores.judged, kept[:, 4] >= 0.2)
        torch.testing.assert_close(
            scores.p_value[scores.judged], head(own.views, own.labels).p_value, atol=0.06, rtol=0
        )
        named = torch.from_numpy(scores.fields()["ood_looks_like"] != "")
        asked, spared, weak = (
            asked + named.sum(),
            spared + (scores.judged & ~named).sum(),
            weak + (~scores.judged).sum(),
        )
    assert sum(crops) == asked > 0
    assert spared > 0
    assert weak > 0


def test_predict_says_what_it_looks_like(records, checkpoint, shared, tmp_path, capsys):
    test = records[1]
    scores = OODHead.load(checkpoint)(test.views, test.labels)
    row = np.flatnonzero(scores.is_ood.numpy() & (scores.looks_like == "rhinoceros") & (test.scores > 0.5))[0]
    detector = f"{shared}/detectors/coco_yolov5n.py:build"
    assert not run("predict", test.image_paths[test.image[row]], "-d", detector, "--flow", checkpoint, "-o", tmp_path)
    assert "looks like: rhinoceros" in capsys.readouterr().out
    [result] = json.loads((tmp_path / "predictions.json").read_text())
    assert "rhinoceros" in [box.get("looks_like") for box in result["boxes"]]


def test_records_of_another_second_network_are_refused(shared):
    with pytest.raises(OODError, match=r"siglip.*dinov2"):
        fit_ood(shared / "released/f4bd249/records", recipe="words")


def test_discover_finds_and_names_the_rhinos(records, checkpoint):
    test = records[1]
    rhinos = next(group for group in discover(test, checkpoint)[:3] if group.name == "rhinoceros")
    truth = test.truth[rhinos.rows]
    assert (truth[truth >= 0] == test.truth_names.index("rhino")).mean() > 0.85
    assert repr(rhinos).startswith(f"rhinoceros, {len(rhinos.rows)} boxes, mostly called ")
