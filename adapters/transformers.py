"""Hugging Face DETR and its relatives. A box is a query, so nothing needs tracing."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.hub import from_hub
from detector_ood.capture.support import support
from detector_ood.core.errors import OODError, listing
from detector_ood.core.scores import Scores

# Each model type, and the image processor for a model that was built from a config and so names none.
PROCESSORS = {
    "detr": "DetrImageProcessor",
    "conditional_detr": "ConditionalDetrImageProcessor",
    "deformable_detr": "DeformableDetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
    "yolos": "YolosImageProcessor",
}


def _stage(output: Any, index: int) -> list[Tensor]:
    """One map of a backbone's (map, mask) pairs, which transformers 4 returns with the position embeddings."""
    pairs = output[0] if isinstance(output, tuple) else output
    return [pairs[index:][0][0]]


def _as_maps(tokens: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
    levels = tokens.transpose(1, 2).split([height * width for height, width in sizes], dim=2)
    return [level.unflatten(2, tuple(size)) for level, size in zip(levels, sizes, strict=True)]


class TransformersAdapter(Adapter):
    """Pass `processor` if you prepare images otherwise than the model's own image processor does."""

    def __init__(self, detector: Any, processor: Any = None) -> None:
        super().__init__(detector)
        config = detector.config
        if config.model_type not in PROCESSORS or not any(
            base.__name__.endswith("ForObjectDetection") for base in type(detector).__mro__
        ):
            raise OODError(
                f"{type(detector).__name__} is not a supported detector. From Hugging Face, load one of "
                f"{listing(PROCESSORS)} with AutoModelForObjectDetection."
            )
        self._processor = processor
        self.label_count = config.num_labels
        self.class_names = [config.id2label.get(label, "N/A") for label in range(config.num_labels)]
        self.activation = "softmax" if config.model_type in ("detr", "yolos") else "sigmoid"
        self.width = self.label_count + (self.activation == "softmax")
        layers = [each for name, each in detector.named_modules() if "class_" in name and isinstance(each, nn.Linear)]
        self.classifiers = [layer for layer in layers if layer.out_features == self.width]
        self.views = (
            ("logits", "support", "head", "backbone") if config.model_type == "yolos" else (*self.views, "support")
        )

    @cached_property
    def processor(self) -> Any:
        if self._processor is None and self.detector.name_or_path:
            return from_hub("AutoImageProcessor", self.detector.name_or_path)
        return self._processor or getattr(transformers, PROCESSORS[self.detector.config.model_type])()

    def _taps(self) -> list[tuple[str, Tap]]:
        base = self.detector.base_model
        if not hasattr(base, "backbone"):
            return []
        projections = [each for name, each in base.named_children() if name.startswith("input_proj")]
        levels = [level for each in projections for level in (each if isinstance(each, nn.ModuleList) else [each])]
        sizes = [("sizes", Tap(level, lambda output: [output.shape[-2:]])) for level in levels]
        stages = [(name, Tap(base.backbone, partial(_stage, index=i))) for name, i in (("backbone", -1), ("mid", -2))]
        return [*stages, *sizes]

    def run(
        self, views: Collection[str], /, pixel_values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        check_pixel_range(pixel_values, limit=20)  # normalised pixels stay below 3
        as_tuple = kwargs.pop("return_dict", None) is False
        capture = Capture(self.classifiers, self.width, self._taps(), views)
        with capture.recording(trace=False):
            output = self.detector(pixel_values, *args, **kwargs, return_dict=True)

        height, width = pixel_values.shape[-2:]
        if self.detector.config.model_type == "yolos":
            mask, grid = None, [side // self.detector.config.patch_size for side in (height, width)]
            capture.tapped["backbone"] = _as_maps(output.last_hidden_state[:, 1 : 1 + grid[0] * grid[1]], [grid])
        else:
            mask, encoded = args[0] if args else kwargs.get("pixel_mask"), output.encoder_last_hidden_state
            capture.tapped["neck"] = _as_maps(encoded, capture.tapped["sizes"]) if torch.is_tensor(encoded) else encoded

        logits = output.logits.detach().float()
        probabilities = logits.softmax(-1)[..., :-1] if self.activation == "softmax" else logits.sigmoid()
        scores, labels = probabilities.max(-1)
        boxes = box_convert(output.pred_boxes.detach().float(), "cxcywh", "xyxy")
        features = capture.calls[-1][0]
        found = []
        for index, pixels in enumerate(pixel_values):
            # The model's boxes are shares of the image without its padding.
            size = (width, height) if mask is None else (mask[index, 0].sum(), mask[index, :, 0].sum())
            own = boxes[index] * torch.stack([torch.as_tensor(side) for side in size * 2]).to(boxes)
            rows = {"logits": logits[index]} | ({} if features is None else {"head": features[index].detach()})
            if "support" in views:
                rows["support"] = support(
                    boxes[index], labels[index], output.pred_boxes[index].T, probabilities[index].T
                )
            columns = boxes[index], scores[index], labels[index], rows, capture.maps(index)
            picture = partial(self._picture, pixels)
            found.append(
                Detections(*columns, input_boxes=own, input_size=(height, width), picture=picture, picture_boxes=own)
            )
        return output.to_tuple() if as_tuple else output, found

    def _picture(self, pixels: Tensor) -> Tensor:
        if not self.processor.do_normalize:
            return pixels
        mean, std = (
            pixels.new_tensor(each).view(3, 1, 1) for each in (self.processor.image_mean, self.processor.image_std)
        )
        return pixels * std + mean

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        fields = {
            name: (torch.stack if torch.is_tensor(first) else np.stack)([each.fields()[name] for each in scores])
            for name, first in scores[0].fields().items()
        }
        if isinstance(output, tuple):
            return (*output, *fields.values())
        for name, values in fields.items():
            setattr(output, name, values)
        return output

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        inputs = self.processor(images=list(images), return_tensors="pt").to(self.detector.device)
        _, found = self.run(views, self.as_input(inputs.pop("pixel_values")), **inputs)
        sizes = (each.boxes.new_tensor(image.size * 2) for each, image in zip(found, images, strict=True))
        return [each.with_boxes(each.boxes * size) for each, size in zip(found, sizes, strict=True)]
