"""Nothing of the user's is replaced, mixed or left behind."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from detector_ood import OODError, Records, evaluate, extract, fit_ood, wrap_with_ood
from detector_ood.reports.fonts import drawable
from tests.support import CLASSES, framework, picture, run, toy_detector


@pytest.fixture(scope="module")
def head(toy_data):
    return fit_ood(toy_detector(), toy_data, class_names=CLASSES)


def test_an_output_replaces_only_our_own_of_its_kind(head, tmp_path):
    onnx = framework("onnx")
    head.save(tmp_path / "head"), head.export_onnx(tmp_path / "graph")
    torch.save(toy_detector().state_dict(), tmp_path / "weights")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "theirs")
    for write, own in ((head.save, "head"), (head.export_onnx, "graph")):
        for path in list(tmp_path.iterdir()):
            if path.name != own:
                before = path.read_bytes()
                with pytest.raises(OODError, match="would be lost"):
                    write(path)
                assert path.read_bytes() == before
        write(tmp_path / own)


@pytest.mark.parametrize("name", ["predictions.json", "0.ood.jpg", "figures.json", "report.html"])
def test_commands_refuse_a_file_of_the_users_before_they_start(head, toy_data, tmp_path, name):
    head.save(flow := tmp_path / "flow.safetensors")
    (tmp_path / name).write_text("mine")
    predict = "predict", toy_data.parent / "val/images/0.png", "--out", tmp_path
    judge = "eval", toy_data, "--json", tmp_path / "figures.json", "--html", tmp_path / "report.html"
    arguments = (
        *(predict if name[0] in "p0" else judge),
        "--flow",
        flow,
        "-d",
        f"{toy_data.parent}/model.py:toy_detector",
    )
    assert "would be lost" in run(*arguments)
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    assert not run(*arguments)
    assert not run(*arguments)


def test_each_photo_gets_its_own_picture_and_keeps_its_name(head, toy_data, tmp_path):
    names = ["a/img.jpg", "b/IMG.jpg", "c/img.1.jpg", "c/img.1.1.jpg", "c/9\u202fAM\u3000猫.png"]
    for seed, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(tmp_path / "in" / name)
    head.save(flow := tmp_path / "flow.safetensors")
    assert not run(
        "predict", tmp_path / "in", "-o", tmp_path, "--flow", flow, "-d", f"{toy_data.parent}/model.py:toy_detector"
    )
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert {each["image"] for each in results} == {str(tmp_path / "in" / name) for name in names}
    assert len({each["picture"].casefold() for each in results if Path(each["picture"]).exists()}) == len(names)


def test_a_running_fit_has_no_file_that_a_kill_would_leave(detector, toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen = []
    detector.register_forward_hook(lambda *_: seen.append(list(tmp_path.rglob("*.*"))))
    fit_ood(detector, toy_data, class_names=CLASSES)
    assert len(seen) > 64
    assert not any(seen)


def test_any_changed_byte_of_a_shard_is_found_or_harmless(detector, toy_data, tmp_path):
    whole = extract(detector, toy_data, tmp_path, class_names=CLASSES)
    content = (shard := tmp_path / "shard-000000.safetensors").read_bytes()
    for place in range(len(content) // 97, len(content), len(content) // 97):
        shard.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(OODError, match="safetensors is damaged"):
            Records.load(tmp_path)
    shutil.copy(tmp_path / "shard-000001.safetensors", shard)
    with pytest.raises(OODError, match="damaged"):
        Records.load(tmp_path)
    shard.unlink()
    torch.testing.assert_close(extract(detector, toy_data, tmp_path, class_names=CLASSES).views, whole.views)


def test_records_of_another_input_size_are_not_kept_or_mixed(head, detector, toy_data, tmp_path, caplog):
    train = extract(detector, toy_data, tmp_path, split="train", class_names=CLASSES)
    detector.transform.min_size = (48,)
    test = extract(detector, toy_data, split="test", class_names=CLASSES)
    for mixing in (
        lambda: extract(detector, toy_data, tmp_path, split="train", class_names=CLASSES),
        lambda: evaluate(test, train=train),
        lambda: train.join(test),
    ):
        with pytest.raises(OODError, match=r"min_size=64 .* min_size=48"):
            mixing()
    wrap_with_ood(detector, head)
    assert "until you calibrate" in caplog.text
    caplog.clear()
    wrap_with_ood(detector, fit_ood(train).calibrate(detector, toy_data))
    assert "until you calibrate" not in caplog.text


@pytest.mark.parametrize("pair", ["éè", "ЖЯ", "猫犬", "ัิ"])
def test_captions_tell_any_two_names_apart(pair):
    framework("matplotlib")
    first, second = (bytes(font.getmask(text)) for text, font in (drawable(char, 20) for char in pair))
    assert first != second
    assert pair not in "éèЖЯ" or drawable(pair, 20)[0] == pair
