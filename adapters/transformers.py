"""Hugging Face's detectors with queries. A box is a query, so nothing in the model needs tracing."""

import copy
import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, new
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import Pipeline
from transformers.models.auto import image_processing_auto

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.graph import Kept, Whole, size_of
from detector_ood.capture.hub import from_hub
from detector_ood.capture.stages import STAGES, input_channels, last_stages, levels, stage_names
from detector_ood.capture.support import support
from detector_ood.capture.wrapped import Scorer, twin_of
from detector_ood.core.detections import scaled
from detector_ood.core.errors import OODError, listing
from detector_ood.core.provenance import Provenance
from detector_ood.core.scores import Scores, map_fields
from detector_ood_adapters.transformers_outputs import ScoredPipeline, WrappedTransformer

log = logging.getLogger(__name__)
_SETTINGS = ("do_resize", "size", "do_rescale", "do_normalize", "pad_size")


def _as_maps(tokens: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = tokens.transpose(1, 2).split([height * width for height, width in sizes], dim=2)
    return [part.reshape(part.shape[0], part.shape[1], *size) for part, size in zip(parts, sizes, strict=True)]


def _classifiers(model: Any) -> list[nn.Linear]:
    """None unless it takes pixels alone, and has layers that give each query a logit for each class and a box."""
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        return []
    arguments, count = inspect.signature(model.forward).parameters, getattr(model.config, "num_labels", 0)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    if "input_ids" in arguments or not any("bbox" in name for name in layers):
        return []
    found = [each for name, each in layers.items() if "class_" in name and each.out_features in (count, count + 1)]
    return [each for each in found if each.out_features == found[-1].out_features]


def _setting(value: Any) -> str:
    sides = dict(value) if hasattr(value, "get") else {}
    return " ".join(f"{name}:{side}" for name, side in sorted(sides.items()) if side) or str(value)


class TransformersAdapter(Adapter):
    """Of a model or a pipeline. Pass `processor` if you prepare images otherwise than the model's own does."""

    def __init__(self, detector: Any, processor: Any = None) -> None:
        self._pipeline = detector if isinstance(detector, Pipeline) else None
        if self._pipeline:
            detector, processor = detector.model, detector.image_processor
        super().__init__(detector)
        self.classifiers = _classifiers(detector)
        if not self.classifiers:
            raise OODError(
                f"{type(detector).__name__} is not a supported detector. From Hugging Face, load a model with fixed "
                "classes, such as DETR, RT-DETR or D-FINE, with AutoModelForObjectDetection."
            )
        config, base = detector.config, detector.base_model
        self._processor = processor
        self._is_fitted_padded: bool | None = None
        self.label_count, self.width = config.num_labels, self.classifiers[0].out_features
        self.class_names = [config.id2label.get(label, "N/A") for label in range(config.num_labels)]
        self.activation = "softmax" if self.width > self.label_count else "sigmoid"
        self._trunk = next(
            (each for each in base.modules() if hasattr(each, "feature_info") or hasattr(each, "stage_names")), None
        )
        self.channels = input_channels(self._trunk or base)
        # Only a model that places its queries by the mask gives shares of the image without its padding.
        self._reads_mask = hasattr(base, "get_valid_ratio") or any(
            name.endswith("position_embedding") and "mask" in " ".join(inspect.signature(each.forward).parameters)
            for name, each in base.named_modules()
        )
        self._inner_stage, self.views = None, ("logits", "support", "head", "backbone")
        if (trunk := self._trunk) is not None:
            count = len(trunk.feature_info.channels() if hasattr(trunk, "feature_info") else trunk.out_indices)
            stages: Any = getattr(getattr(trunk, "encoder", None), "stages", ())
            self.has_one_stage = count == 1
            if self.has_one_stage and len(stages) > 1 and trunk.out_features == trunk.stage_names[-1:]:
                self._inner_stage, count = stages[-2], 2
            self.views = ("logits", "support", "head", *["neck"] * hasattr(base, "encoder"), *stage_names(count))

    @cached_property
    def processor(self) -> Any:
        if self._processor is not None:
            return self._processor
        if name := self.detector.name_or_path:
            try:
                return from_hub("AutoImageProcessor", name)
            except OODError:
                if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
                    raise
        kinds = image_processing_auto.IMAGE_PROCESSOR_MAPPING.get(type(self.detector.config), None)
        if not kinds:
            raise OODError("The model has no image processor. Pass yours: `TransformersAdapter(model, processor)`.")
        processor = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))()
        log.warning(
            "The model was saved without its image processor, so %s prepares its images, with size %s. If yours "
            "differs, save it beside the model or pass `TransformersAdapter(model, processor)`.",
            type(processor).__name__,
            _setting(processor.size),
        )
        return processor

    @property
    def preparation(self) -> dict[str, str]:
        settings = {name: getattr(self.processor, name, None) for name in _SETTINGS}
        if not getattr(self.processor, "do_pad", False):
            settings["pad_size"] = None
        return {name: _setting(value) for name, value in settings.items()}

    def serve(self, fitted: Provenance) -> None:
        """In use, images go through the user's processor, which we see only if it was handed over."""
        if self._processor is not None:
            super().serve(fitted)
        elif fitted.detector:
            self._is_fitted_padded = fitted.detector.preparation.get("pad_size", "None") != "None"

    @cached_property
    def _boxes_span_padding(self) -> bool:
        """With `pad_size`, the processor turned the training boxes into shares of the padded image."""
        if not self._reads_mask:
            return True
        return self.preparation["pad_size"] != "None" if self._is_fitted_padded is None else self._is_fitted_padded

    def _taps(self) -> list[tuple[str, Tap]]:
        if self._trunk is None:
            return []
        projections = [
            each for name, each in self.detector.base_model.named_children() if name.startswith("input_proj")
        ]
        layers = [layer for each in projections for layer in (each if isinstance(each, nn.ModuleList) else [each])]
        sizes = [("sizes", Tap(layer, lambda output: [output.shape[-2:]])) for layer in layers]
        encoded = (
            [("encoded", Tap(self.detector.base_model.encoder, lambda output: [output[0]]))]
            if "neck" in self.views
            else []
        )
        inner = [("mid", Tap(self._inner_stage))] if self._inner_stage else []
        return [(STAGES, Tap(self._trunk, last_stages)), *inner, *sizes, *encoded]

    def _queries(
        self, views: Collection[str], pixels: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Capture, Any, tuple[Any, ...]]:
        """Runs the model. Also gives each query's logits, class probabilities, corners as shares, and features."""
        capture = Capture(self.classifiers if "head" in views else [], self.width, self._taps(), views)
        with capture.recording(trace=False):
            output = self.detector(pixels, *args, **kwargs, return_dict=True)
        capture.read_stages([int(side) for side in pixels.shape[-2:]])
        if self._trunk is None:
            grid = [side // self.detector.config.patch_size for side in pixels.shape[-2:]]
            capture.tapped["backbone"] = _as_maps(output.last_hidden_state[:, 1 : 1 + grid[0] * grid[1]], [grid])
        elif "neck" in views and "neck" in self.views:
            encoded = capture.tapped["encoded"][0]
            capture.tapped["neck"] = (
                _as_maps(encoded, capture.tapped["sizes"]) if torch.is_tensor(encoded) else levels(encoded)
            )
        logits = output.logits.detach().float()
        probabilities = logits.softmax(-1)[..., :-1] if self.activation == "softmax" else logits.sigmoid()
        features = capture.calls[-1][0] if capture.calls else None
        if features is not None and features.dim() == 4:  # every decoder layer was classified at once
            features = features[-1]
        return (
            capture,
            output,
            (logits, probabilities, box_convert(output.pred_boxes.detach().float(), "cxcywh", "xyxy"), features),
        )

    def whole_graph(self, views: Collection[str], example: Any, **settings: Any) -> Whole:
        if settings:
            raise OODError(f"A model with queries takes no {listing(settings)}: the graph gives every query.")
        if not isinstance(example, Tensor | Mapping):
            example = self.processor(images=example or new("RGB", (320, 256)), return_tensors="pt").pixel_values
        given = example if isinstance(example, Mapping) else {"pixel_values": example}
        inputs = {"pixels": given["pixel_values"].detach().float().cpu()}
        inputs |= {"pixel_mask": given["pixel_mask"].cpu()} if "pixel_mask" in given and self._reads_mask else {}
        twin = TransformersAdapter(copy.deepcopy(self.detector).cpu().float())

        def find(pixels: Tensor, *masks: Tensor) -> Kept:
            capture, output, (logits, probabilities, shares, features) = twin._queries(views, pixels, *masks)
            image = torch.arange(logits.shape[0])[:, None].expand(-1, logits.shape[1]).flatten()
            sides = size_of(pixels)[[1, 0, 1, 0]]
            if masks and not self._boxes_span_padding:
                sides = torch.stack([masks[0][:, 0].sum(1), masks[0][:, :, 0].sum(1)] * 2, 1)[image]
            shares, probabilities = shares.flatten(0, 1), probabilities.flatten(0, 1)
            (scores, labels), rows = probabilities.max(1), {"logits": logits.flatten(0, 1)}
            rows |= {} if features is None else {"head": features.flatten(0, 1)}
            rows["support"] = support(
                shares, labels, output.pred_boxes.flatten(0, 1).T, probabilities.T, image[:, None] == image
            )
            return Kept(shares * sides, scores, labels, image, rows, capture.tapped, shares * sides, size_of(pixels))

        # The others work out their anchors or position embeddings in Python, for the example's size.
        any_size = self._reads_mask and not hasattr(self.detector.base_model, "get_valid_ratio")
        axes = {
            name: {0: "batch"} | ({each.dim() - 2: "height", each.dim() - 1: "width"} if any_size else {})
            for name, each in inputs.items()
        }
        own = {
            name: getattr(self.processor, f"image_{name}") for name in ("mean", "std") if self.processor.do_normalize
        }
        notes = {
            "colours": "RGB",
            "layout": "NCHW",
            "white": 1,
            "resize": {side: each for side, each in dict(self.processor.size).items() if each},
            "is_padded": self.preparation["pad_size"] != "None",
            **own,
        }
        return Whole(twin.detector, find, inputs, axes, notes, lambda: find(*inputs.values()).scores)

    def run(
        self, views: Collection[str], /, pixel_values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        check_pixel_range(pixel_values, limit=20)  # normalised pixels stay below 3
        as_tuple = kwargs.pop("return_dict", None) is False
        capture, output, queries = self._queries(views, pixel_values, *args, **kwargs)
        (logits, probabilities, boxes, features), (height, width) = queries, pixel_values.shape[-2:]
        (scores, labels), mask = probabilities.max(-1), args[0] if args else kwargs.get("pixel_mask")
        found = []
        for index, pixels in enumerate(pixel_values):
            size = (width, height) if mask is None or self._boxes_span_padding else _unpadded(mask[index])
            own = scaled(boxes[index], *size)
            rows = {"logits": logits[index]} | ({} if features is None else {"head": features[index].detach()})
            if "support" in views:
                rows["support"] = support(
                    boxes[index], labels[index], output.pred_boxes[index].T, probabilities[index].T
                )
            columns = own, scores[index], labels[index], rows, capture.maps(index)
            found.append(Detections(*columns, input_size=(height, width), picture=partial(self._picture, pixels)))
        return output.to_tuple() if as_tuple else output, found

    def _picture(self, pixels: Tensor) -> Tensor:
        if not self.processor.do_normalize:
            return pixels
        mean, std = (
            pixels.new_tensor(each).view(-1, 1, 1) for each in (self.processor.image_mean, self.processor.image_std)
        )
        return pixels * std + mean

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        def stacked(*images: Any) -> Any:
            return torch.stack(images) if torch.is_tensor(images[0]) else np.stack(images)

        fields = map_fields(stacked, *(each.fields() for each in scores))
        if isinstance(output, tuple):
            return (*output, *fields.values())
        for name, values in fields.items():
            output[name] = values
        return output

    def wrap(self, scorer: Scorer) -> Any:
        model = WrappedTransformer(self, scorer)
        if self._pipeline is None:
            return model
        return twin_of(self._pipeline, ScoredPipeline, model=model, ood_adapter=self, ood_scorer=scorer)

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        prepare = partial(
            self.processor, return_tensors="pt", **({} if self.channels == 3 else {"do_convert_rgb": False})
        )
        inputs = prepare(images=list(images)).to(self.detector.device)
        pixels, mask = self.as_input(inputs.pop("pixel_values")), inputs.get("pixel_mask")
        sizes: list[Any]
        if mask is not None:
            sizes = list(map(_unpadded, mask))
        elif getattr(self.processor, "do_pad", False):
            sizes = [prepare(images=image, do_pad=False).pixel_values.shape[:1:-1] for image in images]
        else:
            sizes = [pixels.shape[:1:-1]] * len(images)
        return [
            each.with_boxes(scaled(each.boxes, image.width / width, image.height / height))
            for each, image, (width, height) in zip(self.run(views, pixels, **inputs)[1], images, sizes, strict=True)
        ]


def _unpadded(mask: Tensor) -> tuple[int, int]:
    return int(mask[0].sum()), int(mask[:, 0].sum())
