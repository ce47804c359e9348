"""The graph that takes feature maps, and the graphs that are refused."""

import io

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, fit_ood, wrap_with_ood
from detector_ood.testing.case import picture
from tests.export.graphs import notes_of, outputs_of
from tests.support import CLASSES, toy_detector


@pytest.fixture(scope="module")
def head(toy_data):
    return fit_ood(toy_detector(), toy_data, class_names=CLASSES)


@torch.no_grad()
def test_the_graph_pools_the_maps_of_the_layers_that_it_names(head, detector, tmp_path):
    model, images, maps = (
        wrap_with_ood(detector, head, return_views=["logits"]),
        [to_tensor(picture(seed)) for seed in (500, 501)],
        {},
    )
    model.export_onnx(path := tmp_path / "maps.onnx", from_maps=True)
    layers = notes_of(path)["layers"]
    assert layers.pop("logits") == ["roi_heads.box_predictor.cls_score"]
    for name, layer in layers.items():
        detector.get_submodule(layer).register_forward_hook(
            lambda _, __, output, name=name: maps.update({name: output})
        )
    found = model(images)
    joined = {name: torch.cat([each[name] for each in found]) for name in ("boxes", "scores", "labels", "ood_p_value")}
    expected, image = joined.pop("ood_p_value"), np.repeat([0, 1], [len(each["scores"]) for each in found])
    rows = joined | {"image": image, "logits": torch.cat([each["ood_views"]["logits"] for each in found])}
    others = maps | {"input_size": np.float32([64, 96])}
    whole, empty, wrong = outputs_of(
        path,
        rows | others,
        {name: each[:0] for name, each in rows.items()} | others,
        rows | others | {"labels": np.resize([3, -1, 10**9], len(image))},
    )
    np.testing.assert_allclose(whole["ood_p_value"], expected, atol=0.01)
    assert not len(empty["is_ood"])
    assert wrong["is_ood"][joined["scores"] >= 0.2].all()


def test_a_label_that_the_detector_lacks_is_flagged(head):
    views = {name: torch.ones(2, size) for name, size in head.info.view_sizes.items()}
    assert head(views, torch.tensor([3, 99])).log_likelihood.tolist() == pytest.approx([-1e30] * 2)


def test_a_detector_with_its_own_post_processing_is_refused(head, detector, tmp_path):
    class Choosy(FasterRCNN):
        def forward(self, images):
            return [each | {"boxes": each["boxes"] + 5} for each in super().forward(images)]

    detector.__class__ = Choosy
    with pytest.raises(OODError, match="other boxes"):
        wrap_with_ood(detector, head).export_onnx(tmp_path / "model.onnx", [to_tensor(picture(1))])


def test_a_second_network_is_refused_by_name(head, detector, tmp_path):
    model = wrap_with_ood(detector, head)
    model.ood_scorer._read.append("encoder")
    with pytest.raises(OODError, match="second network, facebook/dinov2-small"):
        model.export_onnx(tmp_path / "model.onnx")


WAYS = {
    "onnx": lambda model, images: torch.onnx.export(
        model, (images,), io.BytesIO(), **({"dynamo": False} if torch.__version__ >= "2.5" else {})
    ),
    "trace": lambda model, images: torch.jit.trace(model, (images,)),
    "script": lambda model, images: torch.jit.script(model),
    "export": lambda model, images: torch.export.export(model, (images,)),
}


@pytest.mark.parametrize("way", WAYS)
def test_torchs_own_ways_to_a_graph_are_refused(head, detector, way):
    with pytest.raises(Exception, match="export_onnx" if torch.__version__ >= "2.7" or way != "export" else None):
        WAYS[way](wrap_with_ood(detector, head), [to_tensor(picture(1))])


@pytest.mark.skipif(torch.__version__ < "2.3", reason="it cannot say that it is compiling")
@torch.no_grad()
def test_a_compiled_wrapper_is_right(head, detector):
    model = wrap_with_ood(detector, head)
    compiled = torch.compile(model, backend="eager")
    for images in ([to_tensor(picture(seed))] for seed in (1, 2)):
        torch.testing.assert_close(compiled(images), model(images))
