import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import to_tensor

from detector_ood import OODHead, Records, evaluate, extract, fit_ood, wrap_with_ood
from detector_ood.core.recipe import load_recipe
from detector_ood.data import read_image
from detector_ood.paper.toy import TARGETS
from detector_ood.records.matching import Outcome
from detector_ood.reports.pictures import UNKNOWN
from tests.support import CLASSES, QUICK, ROOT, picture, run

SET_QUICK = [word for setting in QUICK for word in ("--set", setting)]


@pytest.fixture(scope="module")
def model(toy_data):
    return f"{toy_data.parent}/model.py:toy_detector"


@pytest.fixture(scope="module")
def made(toy_data, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for split in ("train", "val", "test"):
        assert not run("extract", toy_data, "-d", model, "--split", split, "-o", folder / split)
    assert not run("fit", folder / "train", "-o", folder / "flow.safetensors")
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_python_the_command_and_the_tool_give_the_same_figures(detector, toy_data, model, made, tmp_path):
    expected = evaluate(
        extract(detector, toy_data, split="test", class_names=CLASSES), fit_ood(detector, toy_data, "train", CLASSES)
    )
    assert not run("fit", toy_data, "-d", model)
    assert not run("eval", toy_data, "-d", model, "--flow", "flow.safetensors", "--json", "direct.json")
    tool = [
        sys.executable,
        ROOT / "tools/eval_openset.py",
        made / "test",
        "--flow",
        made / "flow.safetensors",
        "--json",
        "tool.json",
    ]
    assert subprocess.run(tool, capture_output=True, text=True, check=True).stdout.strip() == str(expected)
    texts = [(tmp_path / "direct.json").read_bytes(), (tmp_path / "tool.json").read_bytes(), expected.to_json()]
    direct, tool, python = (json.loads(text, parse_float=lambda digits: round(float(digits), 9)) for text in texts)
    assert direct == tool == python


def test_predict_writes_the_wrappers_fields_and_marks_unknowns(detector, toy_data, model, made, tmp_path):
    photos = [toy_data.parent / f"{split}/images/1.png" for split in ("val", "test")]
    assert not run(
        "predict", *photos, "-d", model, "--flow", made / "flow.safetensors", "-o", "out", "--min-confidence", 0
    )
    wrapped, results = (
        wrap_with_ood(detector, made / "flow.safetensors"),
        json.loads((tmp_path / "out/predictions.json").read_text()),
    )
    for photo, result in zip(photos, results, strict=True):
        [expected] = wrapped([to_tensor(read_image(photo))])
        assert [box["ood_p_value"] for box in result["boxes"]] == expected["ood_p_value"].tolist()
        assert [box["label"] for box in result["boxes"]] == [CLASSES[label] for label in expected["labels"]]
    assert results[0]["picture"] != results[1]["picture"]
    marked = abs(np.array(Image.open(results[1]["picture"]), int) - ImageColor.getrgb(UNKNOWN)).max(2) < 30
    assert any(box["is_ood"] for box in results[1]["boxes"])
    assert marked.sum() > 100


def test_predicting_into_the_photos_folder_spares_them(model, made, tmp_path):
    picture(0).save("a.jpg")
    before = (tmp_path / "a.jpg").read_bytes()
    for _ in range(2):
        assert not run("predict", ".", "-d", model, "--flow", made / "flow.safetensors", "-o", ".")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "a.ood.jpg", "predictions.json"]
    assert (tmp_path / "a.jpg").read_bytes() == before


def test_info_calibrate_and_export(made, capsys, tmp_path):
    assert not run("calibrate", made / "flow.safetensors", made / "val", "-o", "site.safetensors")
    assert not run("export", "site.safetensors")
    capsys.readouterr()
    assert not run("info", "site.safetensors")
    assert not run("info", made / "val")
    boxes, text = int(OODHead.load("site.safetensors").score.calibration.boxes.sum()), capsys.readouterr().out
    assert f"{boxes} held-out boxes" in text
    assert f"{boxes} correct" in text
    assert (tmp_path / "flow.onnx").stat().st_size > 1000


def test_names_stay_text_in_the_terminal_and_the_report(toy_data, model, capsys, tmp_path):
    names = ["<script>alert(1)</script>", "[bold]$\\x$\x1b[2J"]
    data = shutil.copytree(toy_data.parent, tmp_path / '"><b>') / "data.yaml"
    (data.parent / "test/images/1.png").rename(data.parent / 'test/images/"><i>.png')
    (data.parent / "test/labels/1.txt").rename(data.parent / 'test/labels/"><i>.txt')
    options = [
        "-d",
        model,
        "--class-names",
        ",".join(["-", *names]),
        "--rename",
        f"cat={names[0]}",
        "--rename",
        f"dog={names[1]}",
    ]
    assert not run("fit", data, *options)
    assert not run("eval", data, *options, "--flow", "flow.safetensors", "--html", "report.html")
    text = capsys.readouterr().out
    assert "[bold]$\\x$\\x1b[2J" in text
    assert "\x1b" not in text

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert names[0] in texts
    assert not {"script", "i", "link"} & {name for name, _ in tags}
    sources = [dict(attributes)["src"] for name, attributes in tags if name == "img"]
    assert len(sources) > 2
    assert all(source.startswith("data:image/") for source in sources)


def test_errors_are_a_few_lines_and_no_input_is_replaced(toy_data, model, made, tmp_path):
    flow, other = made / "flow.safetensors", model.replace("toy_detector", "other")
    (tmp_path / "labels.json").write_text('{"images": [], "annotations": []}')
    for arguments, words in [
        (["info", "nothing.safetensors"], "does not exist"),
        (["fit", toy_data], "--detector"),
        (["fit", toy_data, "-d", f"{model}x"], "has no function"),
        (["fit", toy_data, "-d", "weights.pt"], "file.py:function"),
        (["fit", toy_data, "-d", model, "--device", "abacus"], "device 'abacus'"),
        (["fit", toy_data, "-d", model, "-o", toy_data], "should end in .safetensors"),
        (["fit", toy_data, "-d", model, "-o", toy_data / "flow.safetensors"], "cannot be written"),
        (["fit", made / "train", "-d", other], "came from another detector"),
        (["fit", made / "train", "--split", "val"], "settled"),
        (["fit", made / "train", "--recipe", "encoder"], "Extract with"),
        (["extract", toy_data, "-d", model, "-o", "x", "--views", "nose"], "no view 'nose'"),
        (["calibrate", flow, made / "val", "-o", flow], "also an input"),
        (["eval", made / "val", "--flow", flow], "0 unknown"),
        (["eval", toy_data, "--flow", flow, "-d", other], "another detector"),
        (["eval", made / "test", "--json", made / "test/records.json"], "would be lost"),
        (["eval", made / "test", "--json", "labels.json"], "would be lost"),
        (["predict", "nothing.jpg"], "does not exist"),
    ]:
        message = run(*arguments)
        assert words in message
        assert message.startswith("Error: ")
        assert len(message) < 600


@pytest.mark.parametrize("name", ["paper-voc", "paper-coco", "paper-robot"])
def test_the_papers_recipes_run_on_a_stand_in(made, tmp_path, name):
    settings = ["training.steps=2", "flow.z_error=0.1"]
    options = ["--recipe", name, "--set", settings[0], "--set", settings[1], "--methods", "crsb_ib"]
    assert not run("eval", made / "test", "--train", made / "train", *options, "--json", "table.json")
    figures = json.loads((tmp_path / "table.json").read_text())["methods"]["crsb_ib"]["figures"]
    test = Records.load(made / "test")
    test = test[np.isin(test.outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    scores = fit_ood(made / "train", recipe=load_recipe(name, settings))(test.views, test.labels).log_likelihood
    assert figures["auroc"]["mean"] == pytest.approx(roc_auc_score(test.outcome == Outcome.CORRECT, scores))


def test_the_papers_figures_run_on_a_stand_in(made, tmp_path):
    assert not run("ablate", made / "train", made / "test", "--vary", "flow.blocks=1,3", *SET_QUICK, "-o", ".")
    sizes = [each["Size, kB"] for each in json.loads((tmp_path / "ablation.json").read_text())["flow.blocks"].values()]
    assert sizes[0] < sizes[1]
    (tmp_path / "short.yaml").write_text("extends: paper\ntraining: {steps: 5}")
    assert not run("tsne", made / "train", made / "test", "--recipe", "short.yaml", "-o", ".")
    assert not run("toy", "--models", "realnvp:crsb_ib", "--seeds", 1, *SET_QUICK, "-o", ".")
    for name, [fit] in json.loads((tmp_path / "toy.json").read_text())["realnvp:crsb_ib"].items():
        target = TARGETS[name]
        one_gaussian = 0.5 * (2 * np.pi * np.e * target.sample(5000, 0)[0].T.cov()).logdet()
        assert target.floor < fit["nll"] < one_gaussian - 0.1, "an untrained flow is one Gaussian"
    for name in ("ablation", "tsne", "toy_moons"):
        assert torch.tensor(np.array(Image.open(f"{name}.png"))).float().std() > 10


def test_importing_loads_no_framework_and_help_loads_no_torch():
    program = """
import sys
import detector_ood.cli.main
assert "torch" not in sys.modules
from detector_ood import *
assert not set("transformers mmdet mmengine ultralytics models matplotlib onnxruntime".split()) & set(sys.modules)
sys.modules["mmdet"] = None
try:
    import detector_ood_adapters.mmdet
except OODError as error:
    print(error)
"""
    assert (
        "pip install mmdet"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    )
