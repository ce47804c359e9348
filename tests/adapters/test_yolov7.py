import copy
from importlib.resources import files

import numpy as np
import pytest
import torch

from detector_ood import OODError, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.fingerprint import difference, fingerprint
from detector_ood.testing.case import IMAGES, Case
from detector_ood.testing.contract import Contract, detect, head_like
from tests.support import framework, plain_support

yolo, general, datasets = map(framework, ("models.yolo", "utils.general", "utils.datasets"))

# deploy/ has Detect; training/ has IDetect, and IAuxDetect from w6 up.
MODELS = [
    "deploy/yolov7-tiny", "deploy/yolov7-tiny fused", "training/yolov7-tiny", "training/yolov7-tiny fused",
    "training/yolov7-tiny one-class", "training/yolov7 fused", "training/yolov7x", "training/yolov7-w6",
    "training/yolov7-e6 fused", "deploy/yolov7-d6", "training/yolov7-e6e fused",
]  # fmt: skip


class YOLOv7(Case):
    first_class = 1

    def __init__(self, name):
        super().__init__(name)
        self.classes = 1 if "one-class" in name else 3
        self.width = 5 + self.classes

    def build(self):
        import yaml

        config = yaml.safe_load((files("cfg") / f"{self.name.split()[0]}.yaml").read_text())
        config["width_multiple"] = 1 if "tiny" in self.name else 0.25  # the same layers, but quick
        model = yolo.Model(config, nc=self.classes).eval()
        model.imgsz = 128
        self.enliven(model)
        with torch.no_grad():
            return model.fuse() if "fused" in self.name else model

    def last_layer(self, model):
        return next(each for each in model.modules() if hasattr(each, "anchor_grid"))

    def layers(self, model):
        return list(self.last_layer(model).m)

    def shift(self, model, column, amount):
        for each in {0, min(column, self.classes)}:  # objectness too
            super().shift(model, 4 + each, amount)

    def silence(self, model):
        self.shift(model, 0, -200)

    def confidence(self, logits):
        objectness, classes = logits.sigmoid().split([1, self.classes], -1)
        return torch.cat([objectness, objectness * (classes if self.classes > 1 else 1), objectness], -1)

    def pixels(self, model, images):
        boxed = [
            datasets.letterbox(np.array(each), 128, auto=len(images) == 1, stride=int(model.stride.max()))[0]
            for each in images
        ]
        return torch.from_numpy(np.stack(boxed)).permute(0, 3, 1, 2).contiguous() / 255

    @torch.no_grad()
    def predict(self, model, images, nms=general.non_max_suppression):
        prediction = model(self.pixels(model, images))[0]
        if hasattr(model, "run_nms"):
            kept, scores = model.run_nms(nms, prediction, 0.05)
        else:
            kept, scores = nms(prediction, 0.05), [None] * len(images)
        return [
            {
                "boxes": rows[:, :4],
                "scores": rows[:, 4],
                "labels": rows[:, 5],
                **(each.fields() if each is not None else {}),
            }
            for rows, each in zip(kept, scores, strict=True)
        ]

    @torch.no_grad()
    def box_of(self, model, image, views, label):
        """The oracle: the row of the model's own output that has these logits, at the cell that has these features."""
        inputs = []
        with self.last_layer(model).register_forward_pre_hook(lambda _, args: inputs.extend(args[0])):
            prediction, raw = model(self.pixels(model, [image]))
        own = [
            (level[0, ..., 4:] == views["logits"]).all(-1)
            & (features[0].movedim(0, -1) == views["head"][: features.shape[1]]).all(-1)
            for level, features in zip(raw[: len(model.stride)], inputs, strict=False)
        ]
        [row] = prediction[0, torch.cat([each.flatten() for each in own])]
        return general.xywh2xyxy(row[None, :4])[0]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=MODELS)
    @staticmethod
    def case(request):
        return YOLOv7(request.param)


CASE = YOLOv7("training/yolov7-tiny")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return CASE.build()


@pytest.fixture(scope="module")
def wrapped(model):
    return wrap_with_ood(model, head_like(detect(model, IMAGES)[1]))


@torch.no_grad()
def test_the_usual_line_keeps_working_and_any_nms_setting_is_followed(model, wrapped):
    pixels = CASE.pixels(model, IMAGES)
    bare = general.non_max_suppression(model(pixels)[0])
    torch.testing.assert_close(general.non_max_suppression(wrapped(pixels, augment=False)[0]), bare, rtol=0, atol=0)
    (everything, _), (all_scores, _) = wrapped.run_nms(
        general.non_max_suppression, wrapped(pixels)[0], 0.3, 1.0, multi_label=True
    )
    for settings in ({"agnostic": True}, {"classes": [1]}, {"multi_label": True}):
        (kept, _), (scores, _) = wrapped.run_nms(general.non_max_suppression, wrapped(pixels)[0], 0.55, 0.3, **settings)
        same = (kept[:, None] == everything).all(2)
        assert same.any()
        rows, others = same.nonzero().T
        torch.testing.assert_close(scores.log_likelihood[rows], all_scores.log_likelihood[others], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_support_sums_the_confidence_of_the_overlapping_candidates(model):
    [found], views = detect(model, IMAGES[:1])
    rows = model(CASE.pixels(model, IMAGES[:1]))[0][0]
    expected = plain_support(found, general.xywh2xyxy(rows[:, :4]), rows[:, 5:] * rows[:, 4:5])
    torch.testing.assert_close(views["support"][:, 0], expected)


def test_an_nms_that_relabels_is_refused(model, wrapped):
    def relabelling(prediction):
        [kept] = general.non_max_suppression(prediction)
        kept[:, 5] = (kept[:, 5] + 1) % 3
        return [kept]

    with torch.no_grad(), pytest.raises(OODError, match="labels are not its logits' columns"):
        wrapped.run_nms(relabelling, wrapped(CASE.pixels(model, IMAGES[:1]))[0])


def test_letterboxing_is_undone(model):
    [_, found], _ = detect(model, IMAGES)
    gain, (width, height) = 128 / 144, IMAGES[1].size
    expected = (found.input_boxes - torch.tensor([(128 - gain * width) / 2, 0] * 2)) / gain
    torch.testing.assert_close(
        found.boxes, expected.clamp(min=0).minimum(torch.tensor([width, height] * 2)), atol=1e-3, rtol=0
    )


@torch.no_grad()
@pytest.mark.parametrize("name", ["training/yolov7", "training/yolov7-w6"])
def test_fused_and_unfused_are_one_detector(name):
    model = YOLOv7(name).build()
    fused = copy.deepcopy(model).fuse()
    weights = [fingerprint(adapter_for(each).weights()) for each in (model, fused, copy.deepcopy(fused).half())]
    assert difference(weights[0], weights[1]) is None
    assert difference(weights[0], weights[2]) is None
    torch.testing.assert_close(
        *(detect(each, IMAGES[:1])[1]["head"][0] for each in (model, fused)), atol=0.01, rtol=0.01
    )


def test_what_cannot_work_is_refused_by_name(model, wrapped, tmp_path, monkeypatch):
    pixels = CASE.pixels(model, IMAGES)
    with pytest.raises(OODError, match="augment"):
        wrapped(pixels, augment=True)
    with pytest.raises(OODError, match="very tensor"):
        wrapped.run_nms(general.non_max_suppression, model(pixels)[0])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OODError, match="no-trace"):
        adapter_for(framework("utils.torch_utils").TracedModel(copy.deepcopy(model), "cpu", 64))
