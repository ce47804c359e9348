import copy
import csv
import json
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, Records, Tracks, extract, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.fingerprint import difference, fingerprint
from detector_ood.core.scores import FIELDS
from detector_ood.data import Sample
from detector_ood.records.matching import Matcher, Outcome
from detector_ood.testing.case import IMAGES, Case
from detector_ood.testing.contract import Contract, detect, head_like, network_input
from tests.support import framework, plain_support, run

ultralytics = framework("ultralytics")

MODELS = [
    "yolov8n",
    "yolov10n",
    "yolo11n",
    "yolo12n",
    "yolo26n",
    "yolo26n end2end",
    "yolo11n-seg",
    "yolo11n-pose",
    "rtdetr-l",
]


class Ultralytics(Case):
    width = 80

    def build(self):
        model = (ultralytics.RTDETR if "rtdetr" in self.name else ultralytics.YOLO)(f"{self.name.split()[0]}.yaml")
        model.overrides.update(imgsz=128, max_det=20)
        if "end2end" in self.name:
            model.model.end2end, model.overrides["nms"] = True, False
        self.width = model.model.model[-1].nc
        model.model.eval()
        pixels = torch.stack([to_tensor(ImageOps.pad(image, (128, 128), color=(114,) * 3)) for image in IMAGES])
        return self.enliven(model, lambda: model.model(pixels))

    def layers(self, model):
        head = model.model.model[-1]
        if "rtdetr" in self.name:
            return [head.dec_score_head[-1]]
        return [branch[-1] for branch in (head.one2one_cv3 if head.end2end else head.cv3)]

    def copy(self, model):
        twin = copy.copy(model)
        twin._modules, twin.predictor = copy.deepcopy(model._modules), None
        return twin

    def network(self, model):
        return model.model

    def shift(self, model, column, amount):
        super().shift(model, column, amount)
        model.predictor = None  # it runs a copy of the weights

    def box_of(self, model, *arguments):
        model.predictor = None
        return super().box_of(model, *arguments)

    def predict(self, model, images):
        return [
            {"boxes": each.boxes.xyxy, "scores": each.boxes.conf, "labels": each.boxes.cls}
            | {name: vars(each)[name] for name in FIELDS if name in vars(each)}
            for each in model.predict(list(images), conf=0.05, verbose=False)
        ]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=MODELS)
    @staticmethod
    def case(request):
        return Ultralytics(request.param)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Ultralytics("yolo11n").build()


@pytest.fixture(scope="module")
def wrapped(model):
    return wrap_with_ood(model, head_like(detect(model, IMAGES)[1]))


def test_fields_follow_the_results_through_indexing_and_conversion(wrapped):
    [result] = wrapped(IMAGES[0], stream=True, verbose=False)
    keep = result.boxes.conf > result.boxes.conf.median()
    assert torch.equal(result[keep].cpu().ood_p_value, result.ood_p_value[keep])
    assert result[3].numpy().ood_log_likelihood.tolist() == [result.ood_log_likelihood[3].item()]
    assert torch.equal(result.to(torch.float64).is_ood, result.is_ood)
    assert result.plot().shape == (128, 160, 3)


def test_names_follow_the_results_too(wrapped):
    [result] = wrapped(IMAGES[0], verbose=False)
    result.ood_looks_like = np.array([f"thing {row}" for row in range(len(result))])
    assert result[torch.arange(len(result)) % 9 == 1].cpu().ood_looks_like.tolist() == [
        "thing 1",
        "thing 10",
        "thing 19",
    ]
    assert result[2].numpy().ood_looks_like.tolist() == ["thing 2"]
    assert result[1:3].ood_looks_like.tolist() == ["thing 1", "thing 2"]


def test_post_processing_that_relabels_is_refused(wrapped, monkeypatch):
    predictor = ultralytics.models.yolo.detect.DetectionPredictor
    construct = predictor.construct_result

    def relabelling(self, kept, *arguments):
        kept[:, 5] = (kept[:, 5] + 1) % 80
        return construct(self, kept, *arguments)

    monkeypatch.setattr(predictor, "construct_result", relabelling)
    with pytest.raises(OODError, match="labels are not its logits' columns"):
        wrapped(IMAGES[0], verbose=False)


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-seg"])
def test_support_sums_the_confidence_of_the_overlapping_candidates(name):
    model, seen = Ultralytics(name).build(), []

    def keep(layer, args, output):
        seen.append(torch.utils._pytree.tree_leaves(output)[0][0].T.clone())

    model.model.model[-1].register_forward_hook(keep)
    [found], views = detect(model, IMAGES[:1])
    expected = plain_support(found, ultralytics.utils.ops.xywh2xyxy(seen[-1][:, :4]), seen[-1][:, 4:84])
    assert expected.std() > 0
    torch.testing.assert_close(views["support"][:, 0], expected)


def test_letterboxing_is_accounted_for(model):
    [_, found], _ = detect(model, IMAGES)
    restored = ultralytics.utils.ops.scale_boxes(found.input_size, found.input_boxes.clone(), IMAGES[1].size[::-1])
    torch.testing.assert_close(restored, found.boxes, atol=1, rtol=0)


def test_fused_and_unfused_are_one_detector(model):
    fused = Ultralytics("yolo11n").copy(model)
    fused.fuse()
    assert difference(*(fingerprint(adapter_for(each).weights()) for each in (model, fused))) is None


def test_what_cannot_work_is_refused_by_name(model, wrapped):
    with pytest.raises(OODError, match="augmentation"):
        wrapped.predict(IMAGES[0], augment=True)
    for name in ("yolo11n-obb.yaml", "yolo11n-cls.yaml"):
        with pytest.raises(OODError, match="not supported"):
            adapter_for(ultralytics.YOLO(name))
    with pytest.raises(OODError, match="pass the `YOLO`"):
        adapter_for(model.model)


@pytest.fixture(scope="module")
def result(model):
    head = head_like(detect(model, IMAGES)[1])
    head.info = replace(head.info, min_confidence=0.01)
    wrapped = wrap_with_ood(model, head, return_views=["logits"])
    wrapped.false_alarm_rate = wrapped(IMAGES[0], verbose=False)[0].ood_p_value.quantile(0.3).item()
    [result] = wrapped(IMAGES[0], verbose=False)
    assert 0 < result.is_ood.sum() < len(result)
    return result


def test_tables_and_pictures_show_the_flag(result):
    assert [row["is_ood"] for row in json.loads(result.to_json())] == result.is_ood.tolist()
    rows = csv.DictReader(result.to_csv().splitlines())
    assert [float(row["ood_p_value"]) for row in rows] == pytest.approx(result.ood_p_value.tolist(), rel=1e-4)
    for part in (result[result.is_ood], result[~result.is_ood]):
        plain = ultralytics.engine.results.Results(part.orig_img, "", part.names, part.boxes.data)
        assert np.array_equal(part.plot(), plain.plot()) != bool(part.is_ood.any())


def test_fields_follow_boxes_that_are_put_in_place(result):
    order, changed = torch.tensor([5, 0, 3]), result.cpu()
    changed.update(boxes=torch.cat([result.boxes.data[order], torch.tensor([[1, 1, 9, 9, 0.123, 0]])]))
    assert changed.ood_p_value.tolist() == [*result.ood_p_value[order].tolist(), 1]
    changed.boxes = changed.boxes[1:3]
    assert torch.equal(changed.ood_views["logits"], result.ood_views["logits"][order[1:]])
    assert changed.numpy()[1].is_ood.tolist() == [result.is_ood[3].item()]


@pytest.mark.parametrize("tracker", [{}, {"tracker": "bytetrack.yaml"}, {"tracker": "botsort.yaml"}], ids=str)
def test_tracked_boxes_keep_their_own_scores(model, tracker):
    wrapped, bare = wrap_with_ood(model, head_like(detect(model, IMAGES)[1])), Ultralytics("").copy(model)
    bare.callbacks = copy.deepcopy(bare.callbacks)
    [plain] = wrapped(IMAGES[0], conf=0.1, verbose=False)
    own = dict(zip(plain.boxes.conf.tolist(), plain.ood_log_likelihood.tolist(), strict=True))
    ours, theirs = (
        [each.track(IMAGES[0], persist=True, verbose=False, **tracker)[0] for _ in range(3)][-1]
        for each in (wrapped, bare)
    )
    assert ours.boxes.is_track
    assert torch.equal(ours.boxes.xyxy, theirs.boxes.xyxy)
    assert ours.ood_log_likelihood.tolist() == [own.get(each, 0) for each in ours.boxes.conf.tolist()]


def test_a_wrapped_model_survives_pickling_and_copying(wrapped):
    expected = wrapped(IMAGES[0], verbose=False)[0].ood_log_likelihood
    for other in (pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped)):
        assert torch.equal(other(IMAGES[0], verbose=False)[0].ood_log_likelihood, expected)


def test_fitting_chooses_the_device_as_predicting_does(model, monkeypatch):
    asked, select = [], ultralytics.engine.predictor.select_device
    adapter, bare = adapter_for(model), Ultralytics("").copy(model)
    assert "support" in adapter.views
    monkeypatch.setattr(
        ultralytics.engine.predictor, "select_device", lambda device, **_: asked.append(device) or select("cpu")
    )
    bare(IMAGES[0], verbose=False), adapter.detect(IMAGES[:1], ["logits"], 0.2)
    assert asked[0] == asked[1]


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_one_and_four_channels_are_fitted_as_opencv_reads_them(mode, tmp_path):
    model = ultralytics.YOLO("yolo11n.yaml")
    model.model = ultralytics.nn.tasks.DetectionModel("yolo11n.yaml", len(mode), 2, verbose=False).eval()
    model.overrides.update(imgsz=96, verbose=False)
    Image.merge(mode, [*IMAGES[0].split(), IMAGES[0].convert("L")][: len(mode)]).save(tmp_path / "a.png")
    array = framework("cv2").imread(str(tmp_path / "a.png"), -1)
    in_use = network_input(lambda: model(array))
    for data in (tmp_path, [array]):
        adapter = adapter_for(model)
        assert "support" in adapter.views
        assert torch.equal(network_input(partial(extract, adapter, data, altered_images=0)), in_use)


def test_the_command_opens_its_weights_and_the_names_match_as_it_read_them(model, tmp_path, capsys):
    written = ["on", "01", "007", "1.50", "null", "0x1f", "1_000", "12:30", "No", "n", "1e3", "2024-01-02"]
    (tmp_path / "data.yaml").write_text("train: images\nnames:\n" + "".join(f"- {name}\n" for name in written))
    trained = ultralytics.nn.autobackend.check_class_names(ultralytics.utils.YAML.load(tmp_path / "data.yaml")["names"])
    for index, name in enumerate(written):
        sample = Sample(tmp_path, np.array([[0.0, 0, 9, 9]]), [name], np.zeros(1, bool), np.zeros(1, bool))
        assert Matcher(list(trained.values()), written)(sample.boxes, np.array([index]), sample)[0] == Outcome.CORRECT

    torch.save({"model": model.model, "train_args": {"imgsz": 128}}, tmp_path / "best.pt")
    IMAGES[0].save(tmp_path / "a.png")
    assert not run("extract", tmp_path / "a.png", "-d", tmp_path / "best.pt", "-o", tmp_path / "records")
    assert Records.load(tmp_path / "records").detector.preparation == {"imgsz": "128"}
    torch.save(model.model.state_dict(), tmp_path / "state.pt")
    assert "file.py:function" in run("extract", tmp_path / "a.png", "-d", tmp_path / "state.pt", "-o", tmp_path / "no")


def test_fields_follow_rows_that_are_dropped_or_refined(result):
    dropped, refined = result.cpu(), result.cpu()
    dropped.boxes.data = dropped.boxes.data[1:]
    assert [row["is_ood"] for row in dropped.summary()] == result.is_ood[1:].tolist()
    refined.update(boxes=result.boxes.data * torch.tensor([1.001] * 4 + [0.9, 1]))
    assert torch.equal(refined.ood_p_value, result.ood_p_value)


def test_tracking_gives_each_tracks_verdict_and_starts_afresh_with_the_tracker(model):
    views = detect(model, IMAGES)[1]
    head = head_like(views | {"logits": views["logits"] + 50})
    wrapped, own = wrap_with_ood(model, head, 0.4), Tracks(head, 0.4)
    for _ in range(6):
        [result] = wrapped.track(IMAGES[0], persist=True, verbose=False)
        assert torch.equal(result.track_is_ood, own.update(result.boxes.id, result.ood_p_value))
    assert [row["track_is_ood"] for row in result[1:].summary()] == result.track_is_ood[1:].tolist()
    assert result.track_is_ood.any()
    wrapped.predictor.trackers[0].reset(), own.reset()
    [result] = wrapped.track(IMAGES[1], persist=True, verbose=False)
    assert torch.equal(result.track_is_ood, own.update(result.boxes.id, result.ood_p_value))
    assert wrapped.monitor.figures["frames"] == 7
