import copy
from importlib.resources import files

import numpy as np
import pytest
import torch

from detector_ood import OODError, to_supervision, wrap_with_ood
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES
from detector_ood.testing.contract import Contract, detect, head_like
from tests.adapters import test_yolov7
from tests.support import framework

common = framework("yolov5.models.common")
yolo, general = map(framework, ("yolov5.models.yolo", "yolov5.utils.general"))


class YOLOv5(test_yolov7.YOLOv7):
    """`hub` is what `torch.hub.load` makes of a file of weights."""

    def __init__(self, name, folder):
        super().__init__(name)
        self.folder = folder

    def build(self):
        model = yolo.DetectionModel(str(files("yolov5") / "models/yolov5n.yaml"), nc=3).eval()
        model.names = dict(enumerate(["cat", "dog", "newt"]))
        self.enliven(model, lambda: model(self.pixels(model, IMAGES)))
        if self.name == "hub":
            torch.save({"model": model}, self.folder / "best.pt")
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
                patch.setattr(framework("yolov5.utils.downloads"), "attempt_download_from_hub", lambda *_, **__: None)
                patch.setattr(common, "attempt_download_from_hub", lambda *_, **__: None, raising=False)
                model = common.AutoShape(common.DetectMultiBackend(self.folder / "best.pt"), verbose=False)
            model.conf, model.max_det = 0.05, 30
        model.imgsz = 128
        return model

    def box_of(self, model, image, views, label):
        if not hasattr(model, "dmb"):
            return super().box_of(model, image, views, label)
        network = copy.deepcopy(model.model.model)
        self.last_layer(network).export = False
        box = super().box_of(network, image, views, label)
        return general.scale_boxes(self.pixels(network, [image]).shape[2:], box[None], image.size[::-1])[0]

    @torch.no_grad()
    def predict(self, model, images):
        if not hasattr(model, "dmb"):
            return super().predict(model, images, general.non_max_suppression)
        results = model(list(images), size=128)
        return [
            {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}
            | {name: getattr(results, name)[index] for name in FIELDS if hasattr(results, name)}
            for index, rows in enumerate(results.xyxy)
        ]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=["bare", "hub"])
    @staticmethod
    def case(request, tmp_path_factory):
        return YOLOv5(request.param, tmp_path_factory.mktemp("weights"))


def test_the_fields_reach_tables_and_single_images(tmp_path):
    model = YOLOv5("hub", tmp_path).build()
    wrapped = wrap_with_ood(model, head_like(detect(model, IMAGES)[1]))
    results = wrapped(list(IMAGES), size=128)
    np.testing.assert_array_equal(results.pandas().xyxy[1]["ood_p_value"], results.ood_p_value[1])
    np.testing.assert_array_equal(to_supervision(results.tolist()[1])["ood_p_value"], results.ood_p_value[1])
    wrapped.max_det = 2
    assert len(wrapped(IMAGES[0], size=128).is_ood[0]) == 2
    with pytest.raises(OODError, match="augment"):
        wrapped(IMAGES[0], augment=True)
