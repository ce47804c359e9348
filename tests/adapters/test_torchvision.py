import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import detection, resnet18
from torchvision.ops import FeaturePyramidNetwork
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.core.scores import FIELDS
from detector_ood.data import read_image
from detector_ood.testing.case import IMAGES, Case
from detector_ood.testing.contract import Contract, assert_same_predictions, detect, head_like, network_input
from tests.support import CLASSES, toy_detector

TWO_STAGE = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 24, "box_detections_per_img": 6}
DENSE = {"min_size": 96, "max_size": 128, "detections_per_img": 20}
MODELS = {
    "fasterrcnn_resnet50_fpn": TWO_STAGE,
    "fasterrcnn_resnet50_fpn_v2": TWO_STAGE,
    "fasterrcnn_mobilenet_v3_large_fpn": TWO_STAGE | {"rpn_score_thresh": 0},
    "maskrcnn_resnet50_fpn": TWO_STAGE,
    "keypointrcnn_resnet50_fpn": TWO_STAGE | {"box_detections_per_img": 2},
    "retinanet_resnet50_fpn": DENSE,
    "retinanet_resnet50_fpn_v2": DENSE,
    "fcos_resnet50_fpn": DENSE,
    "ssd300_vgg16": {"detections_per_img": 20},
    "ssdlite320_mobilenet_v3_large": {"detections_per_img": 20},
}


class Torchvision(Case):
    def __init__(self, name):
        super().__init__(name)
        self.background = None if name.startswith(("retinanet", "fcos")) else 0
        self.reproduces_confidence = not name.startswith("fcos")

    def build(self):
        model = detection.__dict__[self.name](weights_backbone=None, num_classes=3, **MODELS[self.name]).eval()
        return self.enliven(model)

    def layers(self, model):
        if hasattr(model, "roi_heads"):
            return [model.roi_heads.box_predictor.cls_score]
        head = model.head.classification_head
        if hasattr(head, "cls_logits"):
            return [head.cls_logits]
        return [each[-1] if isinstance(each, torch.nn.Sequential) else each for each in head.module_list]

    @torch.no_grad()
    def predict(self, model, images):
        return model([to_tensor(image) for image in images])


class TestContract(Contract):
    @pytest.fixture(scope="class", params=MODELS)
    @staticmethod
    def case(request):
        return Torchvision(request.param)


@pytest.fixture(scope="module")
def head(toy_data):
    return fit_ood(toy_detector(), toy_data, class_names=CLASSES)


@pytest.fixture
def images():
    return [to_tensor(image) for image in IMAGES]


def test_trained_detector_is_unchanged_singly_and_in_batches(aquarium):
    detector, names, data = aquarium
    test = load_dataset(data, "test")[::20]
    records = extract(detector, test, class_names=names)
    confidence = records.views["logits"].softmax(1)[range(len(records)), records.labels]
    assert confidence.tolist() == pytest.approx(records.scores.tolist(), abs=1e-6)
    wrapped = wrap_with_ood(detector, fit_ood(records))
    images = [to_tensor(read_image(sample.image_path)) for sample in test]
    with torch.no_grad():
        for batch in (images[:1], images[1:2], images[2:]):
            assert_same_predictions(wrapped(batch), detector(batch))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_same_weights_in_another_precision_are_accepted(detector, head, dtype):
    assert wrap_with_ood(detector.to(dtype), head).detector is detector


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_another_device_gives_every_box_the_scores_of_the_cpu(detector, head, images, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # In double precision both devices keep the same boxes. On the CPU, this checks the tolerance.
    with torch.no_grad():
        expected = wrap_with_ood(detector, head)(images)
        output = wrap_with_ood(detector, head).to(device, torch.float64)([each.to(device).double() for each in images])
    for ours, theirs in zip(output, expected, strict=True):
        assert {ours[name].device.type for name in FIELDS} == {device}
        assert len(theirs["scores"].unique()) > 5
        ours = {name: ours[name].to(theirs[name]) for name in theirs}
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("layer", ["backbone.body.0.0", "roi_heads.box_predictor.cls_score"])
def test_a_head_for_other_weights_is_refused(detector, head, layer):
    weight = detector.get_submodule(layer).weight.data
    weight += 0.05 * weight.std() * torch.randn_like(weight)
    with pytest.raises(OODError, match=r"another detector.*other weights \(1 of"):
        wrap_with_ood(detector, head)


def test_mistakes_are_named(detector, head, images):
    wrapped = wrap_with_ood(detector, head)
    with pytest.raises(OODError, match="Divide them by 255"):
        wrapped([image * 255 for image in images])
    with pytest.raises(OODError, match="training mode"):
        wrapped.train()(images)
    for unsupported in (resnet18(), torch.nn.Linear(1, 1), "a name"):
        with pytest.raises(OODError, match="not a supported detector"):
            wrap_with_ood(unsupported, head)
    with pytest.raises(OODError, match="No head for this detector's weights ships"):
        wrap_with_ood(detector)


def test_a_detector_that_relabels_its_boxes_is_refused(detector, head, images, toy_data):
    def swap(module, args, output):
        output[0][0]["labels"] = 3 - output[0][0]["labels"]

    detector.roi_heads.register_forward_hook(swap)
    for job in (
        lambda: wrap_with_ood(detector, head)(images),
        lambda: extract(detector, toy_data, class_names=CLASSES),
    ):
        with pytest.raises(OODError, match="labels are not its logits' columns"):
            job()


def test_hooks_are_gone_after_an_error(detector, head):
    with pytest.raises(ValueError, match="images"):
        wrap_with_ood(detector, head)([torch.rand(64, 64)])
    assert not any(module._forward_hooks for module in detector.modules())
    assert not torch.overrides._get_current_function_mode_stack()


def test_gradients_flow_as_before(detector, head, images):
    gradients = []
    for model in (detector, wrap_with_ood(detector, head)):
        image = images[0].clone().requires_grad_()
        model([image])[0]["scores"].sum().backward()
        gradients.append(image.grad)
    assert gradients[0].any()
    assert torch.equal(*gradients)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_wrapped_model_can_be_copied(detector, head, images, duplicate):
    wrapped = wrap_with_ood(detector, head)
    torch.testing.assert_close(duplicate(wrapped)(images), wrapped(images), rtol=0, atol=0)


def test_a_compiled_backbone_works_and_a_compiled_whole_is_refused(detector, head, images):
    expected = wrap_with_ood(detector, head)(images)
    with pytest.raises(OODError, match="Compile its backbone alone"):
        wrap_with_ood(torch.compile(detector, backend="eager"), head)
    detector.backbone.body = torch.compile(detector.backbone.body, backend="eager")
    torch.testing.assert_close(wrap_with_ood(detector, head)(images), expected)


class Trunk(torch.nn.Module):
    """A backbone whose `body` returns a list, with the channels where `order` puts them."""

    out_channels = 8

    def __init__(self, widths, order=(0, 1, 2, 3), channels=3):
        super().__init__()
        self.body, self.order = Stages([channels, *widths], order), tuple(np.argsort(order))
        self.fpn = FeaturePyramidNetwork(widths, 8)

    def forward(self, pixels):
        return self.fpn({str(index): each.permute(self.order) for index, each in enumerate(self.body(pixels))})


class Stages(torch.nn.ModuleList):
    def __init__(self, widths, order):
        super().__init__(torch.nn.Conv2d(*pair, 4, 4) for pair in pairwise(widths))
        self.order = order

    def forward(self, pixels):
        return [(pixels := stage(pixels)).permute(self.order) for stage in self]


def on_trunk(widths, *args, kind=detection.FasterRCNN, channels=3, **options):
    torch.manual_seed(0)
    anchors = detection.rpn.AnchorGenerator([(16,)] * len(widths), [(1.0,)] * len(widths))
    trunk = Trunk(widths, *args, channels=channels)
    return kind(trunk, 3, rpn_anchor_generator=anchors, **TWO_STAGE, **options).eval()


@pytest.mark.parametrize("size", [(160, 128), (96, 96), (64, 128)])
def test_a_trunk_with_its_channels_last_gives_the_same_views(size):
    images = [IMAGES[0].resize(size)]
    first, last = (detect(on_trunk([24, 40], order), images)[1] for order in ((0, 1, 2, 3), (0, 2, 3, 1)))
    assert (last["mid"].shape[1], last["backbone"].shape[1]) == (24, 40)
    torch.testing.assert_close(first, last)


def test_a_lone_stage_is_one_view_and_a_head_that_read_it_twice_still_scores(images):
    model = on_trunk([24])
    [found], views = detect(model, IMAGES[:1])
    assert "mid" not in extract(model, IMAGES, class_names=CLASSES).views
    head = head_like(twice := views | {"mid": views["backbone"]})
    torch.testing.assert_close(
        wrap_with_ood(model, head)(images[:1])[0]["ood_p_value"], head(twice, found.labels).p_value
    )


@pytest.mark.parametrize(("mode", "white"), [("L", 1), ("RGBA", 1), ("RGB", 255)])
def test_files_become_the_tensors_that_the_transform_expects(mode, white, tmp_path):
    count = len(mode)
    model = on_trunk([8, 16], channels=count, image_mean=[0.4 * white] * count, image_std=[0.2 * white] * count)
    image = Image.merge(mode, [*IMAGES[0].split(), IMAGES[0].convert("L")][:count])
    for index in range(5):
        image.save(tmp_path / f"{index}.png")
    in_use = network_input(lambda: model([to_tensor(image) * white]))
    torch.testing.assert_close(
        network_input(lambda: extract(model, tmp_path, class_names=CLASSES, altered_images=0)), in_use
    )
    assert len(extract(model, tmp_path, class_names=CLASSES, altered_images=5).twin_views["logits"])
    [found], _ = detect(model, [image])
    torch.testing.assert_close(found.picture(), to_tensor(image))


def test_a_subclass_is_called_with_its_own_arguments(images):
    class ForInference(detection.FasterRCNN):
        def forward(self, images, *, most=3):
            self.roi_heads.detections_per_img = most
            return super().forward(images)

    model = on_trunk([8, 16], kind=ForInference)
    wrapped = wrap_with_ood(model, head_like(detect(model, IMAGES)[1]))
    assert [len(wrapped(images, **options)[0]["is_ood"]) for options in ({}, {"most": 2})] == [3, 2]


def test_returned_views_are_those_of_the_records(head, detector, images):
    [found] = wrap_with_ood(detector, head, return_views=["logits", "neck"])(images[:1])
    records, strong = extract(detector, IMAGES[:1], class_names=CLASSES), found["scores"] >= 0.2
    for name, view in found["ood_views"].items():
        torch.testing.assert_close(view[strong], records.views[name])
    with pytest.raises(OODError, match="no view 'encoder' to return"):
        wrap_with_ood(detector, head, return_views=["encoder"])
