import pytest
import torch
from msgspec.structs import replace
from torchvision.ops import box_convert

from detector_ood import OODError, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.views import views_of
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES, Case
from detector_ood.testing.contract import Contract, detect, head_like
from tests.support import framework

transformers = framework("transformers")

SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 12,
}
RESIZED = {"size": {"shortest_edge": 96, "longest_edge": 160}}
SQUARE = {"size": {"height": 128, "width": 128}}
RT_DETR = SMALL | {"encoder_hidden_dim": 32, "encoder_in_channels": [16, 24, 32], "decoder_in_channels": [32] * 3}
YOLOS = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "num_detection_tokens": 12,
}
MODELS = {
    "Detr": (SMALL, "Detr", RESIZED),
    "ConditionalDetr": (SMALL, "ConditionalDetr", RESIZED),
    "DeformableDetr": (SMALL | {"with_box_refine": True}, "DeformableDetr", RESIZED),
    "RTDetr": (RT_DETR, "RTDetr", SQUARE),
    "RTDetrV2": (RT_DETR, "RTDetr", SQUARE),
    "Yolos": (YOLOS, "Yolos", RESIZED),
}


class Transformers(Case):
    always_has_boxes = True

    def __init__(self, name, folder):
        super().__init__(name)
        self.folder = folder
        self.background, self.width = (3, 4) if name in ("Detr", "Yolos") else (None, 3)

    def build(self):
        settings, processor, size = MODELS[self.name]
        if self.name != "Yolos":
            kind = transformers.RTDetrResNetConfig if self.name.startswith("RT") else transformers.ResNetConfig
            trunk = kind(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=[2, 3, 4])
            settings = settings | {"backbone_config": trunk}
        config = getattr(transformers, f"{self.name}Config")(num_labels=3, **settings)
        self.processor = getattr(transformers, f"{processor}ImageProcessor")(**size)
        self.processor.save_pretrained(self.folder)
        model = getattr(transformers, f"{self.name}ForObjectDetection")(config).eval()
        model.name_or_path = str(self.folder)
        for parameter in model.parameters():  # at their initial size, all queries give the same output
            if parameter.dim() > 1:
                parameter.data += torch.randn_like(parameter) * parameter[0].numel() ** -0.5
        return self.enliven(model)

    def layers(self, model):
        if hasattr(model, "class_labels_classifier"):
            return [getattr(model.class_labels_classifier, "layers", [model.class_labels_classifier])[-1]]
        return [(getattr(model.model.decoder, "class_embed", None) or model.class_embed)[-1]]

    @torch.no_grad()
    def predict(self, model, images):
        output = model(**self.processor(images=images, return_tensors="pt"))
        scores, labels = self.confidence(output.logits.float())[..., :3].max(-1)
        columns = {"boxes": output.pred_boxes, "scores": scores, "labels": labels, "logits": output.logits}
        columns |= {name: getattr(output, name) for name in FIELDS if hasattr(output, name)}
        return [{name: values[index] for name, values in columns.items()} for index in range(len(images))]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=MODELS)
    @staticmethod
    def case(request, tmp_path_factory):
        return Transformers(request.param, tmp_path_factory.mktemp("processor"))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Transformers("Detr", tmp_path_factory.mktemp("processor"))


def test_padding_is_accounted_for(case):
    model = case.build()
    found, _ = detect(model, IMAGES)
    inputs = case.processor(images=IMAGES, return_tensors="pt")
    for each, image, mask, bare in zip(found, IMAGES, inputs.pixel_mask, case.predict(model, IMAGES), strict=True):
        shares = box_convert(bare["boxes"], "cxcywh", "xyxy")
        torch.testing.assert_close(each.boxes, shares * torch.tensor(image.size * 2))
        torch.testing.assert_close(each.input_boxes, shares * torch.stack([mask.any(0).sum(), mask.any(1).sum()] * 2))


def test_the_encoder_sees_the_photo_again(case):
    adapter = adapter_for(case.build())
    [found] = adapter.detect([IMAGES[0].point(lambda _: 51)], [], 0)
    torch.testing.assert_close(found.picture(), torch.full_like(found.picture(), 0.2))
    assert views_of([found], ["logits"])["logits"].shape == (12, 4)


def test_queries_weaker_than_the_fit_are_not_judged(case):
    model = case.build()
    other_views = {name: view + 3 for name, view in detect(model, IMAGES)[1].items()}
    head, [bare] = head_like(other_views), case.predict(model, IMAGES[:1])
    head.info = replace(head.info, min_confidence=bare["scores"].median().item())
    [output], weak = case.predict(wrap_with_ood(model, head, 0.9), IMAGES[:1]), bare["scores"] < bare["scores"].median()
    assert torch.equal(output["ood_p_value"] == 1, weak)
    assert output["is_ood"][~weak].any()
    assert not output["is_ood"][weak].any()


def test_a_tuple_output_gains_three_items(case):
    model = case.build()
    wrapped, inputs = (
        wrap_with_ood(model, head_like(detect(model, IMAGES)[1])),
        case.processor(images=IMAGES, return_tensors="pt"),
    )
    bare, output = model(**inputs, return_dict=False), wrapped(**inputs, return_dict=False)
    torch.testing.assert_close(output[:-3], bare, rtol=0, atol=0)
    assert torch.equal(output[-1], wrapped(**inputs).is_ood)
    assert list(wrapped(**inputs)) == list(model(**inputs))


def test_half_reaches_the_detector_and_not_the_head(case):
    model = case.build()
    wrapped = wrap_with_ood(model, head_like(detect(model, IMAGES)[1])).half().to("cpu")
    pixels = case.processor(images=IMAGES[0], return_tensors="pt").pixel_values.half()
    with torch.inference_mode():
        output = wrapped(pixels)
        assert torch.equal(output.logits, model(pixels).logits)
    assert (output.logits.dtype, output.ood_log_likelihood.dtype) == (torch.float16, torch.float32)


def test_a_model_that_is_no_detector_is_refused():
    with pytest.raises(OODError, match="AutoModelForObjectDetection"):
        adapter_for(transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1])))
