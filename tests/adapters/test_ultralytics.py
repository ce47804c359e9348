import copy

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.fingerprint import difference, fingerprint
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES, Case
from detector_ood.testing.contract import Contract, detect, head_like
from tests.support import framework, plain_support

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
