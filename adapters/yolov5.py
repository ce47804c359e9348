"""YOLOv5: the model that `torch.hub` gives, and the bare one, which is used as YOLOv7's is."""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from detector_ood.capture import Capture, Detections, Tap
from detector_ood.capture.wrapped import Scorer, WrappedDetector, twin_of
from detector_ood.core.detections import letterboxed
from detector_ood.core.errors import OODError, require
from detector_ood.core.scores import ALL_FIELDS, VIEWS_FIELD, Scores
from detector_ood_adapters.yolo_candidates import Candidates
from detector_ood_adapters.yolo_graph import Nms as NmsSettings
from detector_ood_adapters.yolov7 import Nms, YOLOv7Adapter


class YOLOv5Adapter(YOLOv7Adapter):
    @property
    def network(self) -> Any:
        """Inside any `AutoShape` and `DetectMultiBackend`."""
        model = self.detector
        while not isinstance(inner := getattr(model, "model", None), torch.nn.Sequential):
            if not isinstance(inner, torch.nn.Module) or isinstance(inner, torch.jit.ScriptModule):
                raise OODError("This YOLOv5 runs an exported file, which hides its logits. Load its `.pt` weights.")
            model = inner
        return model

    def _capture(self, views: Collection[str], *taps: tuple[str, Tap]) -> Capture:
        return super()._capture(views, *taps, *(("raw", Tap(layer)) for layer in self.last_layer.m))

    def _raw(self, capture: Capture, output: Any) -> Sequence[Tensor]:
        return [
            each.reshape(each.shape[0], -1, capture.width, *each.shape[2:]).permute(0, 1, 3, 4, 2)
            for each in capture.tapped["raw"]
        ]

    def _tools(self) -> tuple[Any, Nms, Any]:
        package = type(self.last_layer).__module__.removesuffix("models.yolo")
        general, augmentations = (require(f"{package}utils.{name}") for name in ("general", "augmentations"))
        return augmentations.letterbox, general.non_max_suppression, general.scale_boxes


class AutoShapeAdapter(YOLOv5Adapter):
    """It takes pictures and runs NMS itself."""

    clips_boxes = True

    def _usual_nms(self) -> NmsSettings:
        if self.detector.agnostic or self.detector.multi_label or self.detector.classes is not None:
            raise OODError("`agnostic`, `multi_label` and `classes` cannot be exported. Turn them off.")
        return NmsSettings(self.detector.conf, self.detector.iou, self.detector.max_det)

    def run(
        self, views: Collection[str], /, ims: Any, size: Any = 640, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        if any(args) or any(kwargs.values()) or isinstance(ims, Tensor):
            raise OODError("`augment`, `profile` and tensors are not supported. Pass pictures, arrays or paths.")
        stack, seen = ExitStack(), []

        def follow(output: Any) -> list[Any]:
            seen.append(Candidates(capture, output[0]))
            stack.enter_context(capture.trace)
            return []

        capture = self._capture(views, ("prediction", Tap(self.network, follow)))
        with capture.recording(), stack:
            output = self.detector(ims, size)
            confidences = [kept[:, 4] for kept in output.pred]
        raw, input_size, found = self._raw(capture, output), output.s[-2:], []
        for index, (kept, scores, pixels) in enumerate(zip(output.pred, confidences, output.ims, strict=True)):
            own, picture = letterboxed(kept[:, :4], pixels.shape[:2], input_size), partial(_picture, pixels)
            found.append(
                seen[0].kept(index, raw, kept, scores, own, input_size=input_size, picture=picture, pixels=pixels)
            )
        return output, found

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        fields = [each.fields() for each in scores]
        return twin_of(output, _ScoredDetections, **{name: [each[name] for each in fields] for name in fields[0]})

    def wrap(self, scorer: Scorer) -> Any:
        return WrappedDetector(self, scorer)

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        bolder = copy.copy(self)
        bolder.detector = copy.copy(self.detector)
        bolder.detector.conf = min_confidence
        return bolder.run(views, [np.asarray(image) for image in images], self.size)[1]


def _picture(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1) / 255


class _ScoredDetections:
    """Each field is a list with one item an image, as `xyxy` is."""

    def _fields(self) -> dict[str, list[Any]]:
        return {name: vars(self)[name] for name in ALL_FIELDS if name in vars(self)}

    def pandas(self) -> Any:
        tables = super().pandas()  # type: ignore[misc]
        for name, images in self._fields().items():
            for frame in ("xyxy", "xyxyn", "xywh", "xywhn") if name != VIEWS_FIELD else ():
                for table, values in zip(getattr(tables, frame), images, strict=True):
                    table[name] = values.tolist()
        return tables

    def tolist(self) -> list[Any]:
        return [
            twin_of(each, _ScoredDetections, **{name: [images[index]] for name, images in self._fields().items()})
            for index, each in enumerate(super().tolist())  # type: ignore[misc]
        ]
