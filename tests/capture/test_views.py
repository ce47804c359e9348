import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, OODHead, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.capture import Detections
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.views import pool, views_of
from detector_ood.core.recipe import EncoderSpec, load_recipe
from detector_ood.data import read_image
from tests.support import CLASSES, framework, picture


@given(st.integers(0, 25), st.integers(0, 15), st.integers(10, 40), st.integers(10, 30))
def test_pooling_is_the_mean_over_the_area(x, y, width, height):
    cells = torch.randn(3, 5, 7)
    pixels = cells.repeat_interleave(10, 1).repeat_interleave(10, 2)
    box = torch.tensor([[x / 70, y / 50, (x + width) / 70, (y + height) / 50]])
    torch.testing.assert_close(
        pool([cells, cells[:, :2]], box)[0][0], pixels[:, y : y + height, x : x + width].mean((1, 2)), atol=1e-5, rtol=0
    )


def test_boxes_without_area_or_outside_the_map_are_pooled_too():
    boxes = torch.tensor([[0.5, 0.5, 0.5, 0.5], [2, 2, 3, 3], [-1, -1, 0, 0], [float("nan")] * 4])
    torch.testing.assert_close(pool([torch.ones(2, 4, 4)], boxes)[0], torch.ones(4, 2))


def test_maps_are_pooled_where_the_box_is_in_the_padded_resized_input(detector):
    images, adapter, seen = [picture(0, (192, 64)), picture(1, (40, 80))], adapter_for(detector), []
    with torch.no_grad(), detector.backbone.body.register_forward_hook(lambda *call: seen.append(call[2]["1"])):
        found = adapter.detect(images, ["backbone"], 0)
    for index, (each, gain) in enumerate(zip(found, (0.5, 1.2), strict=True)):
        assert tuple(each.input_size) == (96, 96)
        views = views_of([each], ["backbone", "size"])
        torch.testing.assert_close(views["backbone"], pool([seen[0][index]], each.boxes * gain / 96)[0])
        sides = ((each.boxes[:, 2:] - each.boxes[:, :2]) * gain).clamp(min=1)
        torch.testing.assert_close(views["size"][:, 0].exp(), sides.prod(1).sqrt())
    assert found[0].available_views == ["logits", "backbone", "size", "encoder"], "nothing is kept for other views"


def test_detections_are_checked_on_construction():
    boxes, scores = torch.zeros(3, 4), torch.zeros(3)
    with pytest.raises(OODError, match="labels, logits, mid of the wrong shape"):
        Detections(boxes, scores, scores[:2], {"logits": torch.zeros(4, 2)}, {"mid": [torch.zeros(1, 2, 5, 5)]})


def test_the_encoder_agrees_with_dinov2_on_a_plain_crop():
    transformers, spec = framework("transformers"), load_recipe("encoder").encoder
    encoder, image = Encoder(spec), picture(3, (200, 150))
    processor = transformers.AutoImageProcessor.from_pretrained(spec.name, do_resize=False, do_center_crop=False)
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(spec.name)
        expected = model(**processor(image.crop((60, 30, 158, 128)), return_tensors="pt")).pooler_output
    view = encoder([(to_tensor(image), torch.tensor([[0.0, 0, 20, 20], [60, 30, 158, 128]]))])
    assert torch.cosine_similarity(view[1:], expected) > 0.995 > torch.cosine_similarity(view[:1], expected)
    assert encoder.spec == spec
    assert encoder([]).shape == (0, 384)


def test_any_image_model_can_be_the_encoder(detector, toy_data, tmp_path):
    framework("timm")
    recipe, data = (
        load_recipe("encoder", ["encoder.name=timm/resnet18.a1_in1k", "encoder.crop_size=32"]),
        load_dataset(toy_data, "val"),
    )
    fit_ood(detector, data[:8], class_names=CLASSES, recipe=recipe).save(tmp_path / "flow")
    head = OODHead.load(tmp_path / "flow")
    assert (head.info.view_sizes["encoder"], len(head.info.recipe.encoder.revision)) == (512, 40)
    records = extract(detector, data[9:10], class_names=CLASSES, views=recipe.views, encoder=head.info.recipe.encoder)
    [output] = wrap_with_ood(detector, head)([to_tensor(read_image(data[9].image_path))])
    expected = head(records.views, records.labels).log_likelihood
    torch.testing.assert_close(output["ood_log_likelihood"][: len(records)], expected, atol=0.05, rtol=0.05)


def test_a_missing_model_says_what_to_download(monkeypatch):
    monkeypatch.setattr(framework("huggingface_hub").constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="hf download nobody/nothing"):
        Encoder(EncoderSpec("nobody/nothing"))
