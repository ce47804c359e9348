import pytest
import torch
from msgspec.structs import replace
from torchvision.ops import box_convert

from detector_ood import OODError, extract, wrap_with_ood
from detector_ood.api.extraction import describe
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.views import views_of
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES, Case, picture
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
PADDED = {"do_pad": True, "pad_size": {"height": 160, "width": 160}}
VIT = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 16, "num_windows": 2}
RF_DETR = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 12, "group_detr": 1}
MODELS = {
    "Detr": (SMALL, "Detr", RESIZED),
    "ConditionalDetr": (SMALL, "ConditionalDetr", RESIZED),
    "DeformableDetr": (SMALL | {"with_box_refine": True}, "DeformableDetr", RESIZED),
    "RTDetr": (RT_DETR, "RTDetr", SQUARE),
    "RTDetrV2": (RT_DETR, "RTDetr", SQUARE),
    "DFine": (RT_DETR, "RTDetr", SQUARE),
    "RfDetr": (RF_DETR, "RfDetr", SQUARE),
    "DabDetr": ({"hidden_size": 32} | {k: v for k, v in SMALL.items() if k != "d_model"}, "ConditionalDetr", RESIZED),
    "Detr padded": (SMALL, "Detr", RESIZED | PADDED),
    "RTDetr padded": (RT_DETR, "RTDetr", {"size": {"max_height": 128, "max_width": 128}} | PADDED),
    "Yolos": (YOLOS, "Yolos", RESIZED),
}


class Transformers(Case):
    always_has_boxes, stages = True, (2, 3, 4)

    def __init__(self, name, folder):
        super().__init__(name)
        self.folder = folder
        self.background, self.width = (3, 4) if name.split()[0] in ("Detr", "Yolos") else (None, 3)

    def build(self):
        settings, processor, size = MODELS[self.name]
        family = self.name.split()[0]
        if family == "RfDetr":
            settings = settings | {
                "backbone_config": transformers.RfDetrDinov2Config(**VIT, image_size=128, out_indices=[2, 3])
            }
        elif family != "Yolos":
            kind = transformers.RTDetrResNetConfig if self.name.startswith("RT") else transformers.ResNetConfig
            trunk = kind(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=self.stages)
            settings = settings | {"backbone_config": trunk}
        config = getattr(transformers, f"{family}Config")(num_labels=3, **settings)
        self.processor = getattr(transformers, f"{processor}ImageProcessor")(**size)
        self.processor.save_pretrained(self.folder)
        model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
        model.name_or_path = str(self.folder)
        for parameter in model.parameters():  # at their initial size, all queries give the same output
            if parameter.dim() > 1:
                parameter.data += torch.randn_like(parameter) * parameter[0].numel() ** -0.5
        return self.enliven(model)

    def layers(self, model):
        if hasattr(model, "class_labels_classifier"):
            return [getattr(model.class_labels_classifier, "layers", [model.class_labels_classifier])[-1]]
        layers = getattr(model.model.decoder, "class_embed", None) or model.class_embed
        return [layers if isinstance(layers, torch.nn.Linear) else layers[-1]]

    def network(self, model):
        return model.state_dict() if self.name == "RfDetr" else model  # its own hooks cannot be pickled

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
        torch.testing.assert_close(each.in_input, shares * torch.stack([mask.any(0).sum(), mask.any(1).sum()] * 2))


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
    assert list(wrapped(**inputs)) == [*model(**inputs), *FIELDS]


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


@pytest.mark.parametrize("name", ["Detr padded", "RTDetr padded"])
def test_a_model_that_predicts_its_padded_training_target_finds_the_true_box(name, tmp_path):
    case, box = Transformers(name, tmp_path), [100.0, 80, 160, 140]
    model, image = case.build(), picture(0, (320, 180))
    objects = {"image_id": 0, "annotations": [{"bbox": [100, 80, 60, 60], "category_id": 0, "area": 1, "iscrowd": 0}]}
    inputs = case.processor(images=image, annotations=objects, return_tensors="pt")
    [target] = inputs.pop("labels")
    model.register_forward_hook(lambda _, __, output: setattr(output, "pred_boxes", target["boxes"].expand(1, 12, 4)))
    [found], views = detect(model, [image])
    torch.testing.assert_close(found.boxes[0], torch.tensor(box), atol=1, rtol=0)

    head = head_like(views)
    head.info = replace(head.info, detector=describe(adapter_for(model), None))
    model.name_or_path = ""  # in use, the padding is known from the head alone
    output = wrap_with_ood(model, head, return_views=["size"])(**inputs)
    torch.testing.assert_close(output.ood_views["size"][0], views["size"])


def test_a_resnet_with_one_output_gives_the_mid_that_it_would_with_two(tmp_path):
    case = Transformers("Detr", tmp_path)
    case.stages = (4,)
    model, seen = case.build(), []
    model.model.backbone.model.encoder.stages[2].register_forward_hook(lambda _, __, output: seen.append(output))
    [found], views = detect(model, IMAGES[:1])
    assert torch.equal(found.maps["mid"][0], seen[-1][0])
    assert (views["mid"].shape[1], views["backbone"].shape[1]) == (24, 32)


def test_a_model_without_its_processor_gets_its_familys_and_says_so(case, tmp_path, caplog):
    case.build().save_pretrained(tmp_path)
    records = extract(transformers.AutoModelForObjectDetection.from_pretrained(tmp_path), IMAGES[:1])
    assert records.detector.preparation["size"] == "longest_edge:1333 shortest_edge:800"
    assert "saved without its image processor" in caplog.text


@pytest.mark.parametrize("name", ["Detr", "DeformableDetr", "RTDetr", "RfDetr"])
def test_post_processing_keeps_each_boxs_fields(name, tmp_path):
    case = Transformers(name, tmp_path)
    model = case.build()
    wrapped = wrap_with_ood(model, head_like(detect(model, IMAGES)[1]), return_views=["logits"])
    output = wrapped(**case.processor(images=IMAGES, return_tensors="pt"))
    bare = case.processor.post_process_object_detection(output, 0.3)
    for image, kept in enumerate(wrapped.post_process_object_detection(output, 0.3)):
        torch.testing.assert_close({key: kept[key] for key in bare[image]}, bare[image], rtol=0, atol=0)
        corners = box_convert(output.pred_boxes[image], "cxcywh", "xyxy")
        queries = (kept["boxes"][:, None] - corners).abs().sum(2).argmin(1)
        assert len(queries) > 1
        assert torch.equal(kept["ood_log_likelihood"], output["ood_log_likelihood"][image, queries])
        assert torch.equal(kept["ood_views"]["logits"], output.logits[image, queries])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_pipeline_gives_the_flag(case, batch_size):
    model, images = case.build(), [IMAGES[0], IMAGES[1].resize(IMAGES[0].size)]
    pipe = transformers.pipeline("object-detection", model=model, image_processor=case.processor, device="cpu")
    head = head_like(detect(model, IMAGES)[1])
    scored, bare = (
        each(images, threshold=0.1, batch_size=batch_size)
        for each in (wrap_with_ood(pipe, head, return_views=["size"]), pipe)
    )
    for ours, theirs, direct in zip(scored, bare, case.predict(wrap_with_ood(model, head), images), strict=True):
        assert [{key: box[key] for key in ("score", "label", "box")} for box in ours] == theirs != []
        expected = direct["ood_log_likelihood"][direct["scores"] > 0.1].tolist()
        assert [box["ood_log_likelihood"] for box in ours] == pytest.approx(expected, rel=1e-3, abs=1e-4)
