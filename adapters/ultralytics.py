"""Ultralytics YOLO (v8 and newer) and RT-DETR, through `model.predict` and `Results`."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from ultralytics.engine.model import Model
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.support import support
from detector_ood.capture.wrapped import Scorer
from detector_ood.core.detections import scaled
from detector_ood.core.errors import OODError
from detector_ood.core.scores import FIELDS, LOOKS_LIKE, Scores
from detector_ood_adapters.yolo_layers import feature_taps

_RESCALE_ONLY = DetectionPredictor.construct_result
OnBatch = Callable[[list[Results], list[Detections]], list[Results]]


class ScoredResults(Results):
    """`Results` with the three fields, which follow it through indexing, tracking, `.cpu()` and `.numpy()`."""

    def _apply(self, fn: str, *args: Any, **kwargs: Any) -> "ScoredResults":
        result = super()._apply(fn, *args, **kwargs)
        result.__class__ = ScoredResults
        for name in FIELDS:
            values = getattr(self, name)
            if isinstance(values, Tensor) or fn == "__getitem__":
                values = getattr(values, fn)(*args, **kwargs).reshape(-1)
            elif fn in ("to", "cuda"):
                values = getattr(torch.as_tensor(values), fn)(*args, **kwargs)
            if name == "is_ood" and isinstance(values, Tensor):
                values = values.bool()  # `.to(dtype)` is meant for the numbers
            setattr(result, name, values)
        if (names := vars(self).get(LOOKS_LIKE)) is not None:
            rows = (
                torch.arange(len(names), device=getattr(args[0], "device", None))[args[0]]
                if fn == "__getitem__"
                else None
            )
            setattr(result, LOOKS_LIKE, names if rows is None else names[rows.reshape(-1).cpu().numpy()])
        return result


def _classifiers(last_layer: Any) -> list[Any]:
    if hasattr(last_layer, "dec_score_head"):
        return [last_layer.dec_score_head[last_layer.decoder.eval_idx]]
    return [branch[-1] for branch in (last_layer.one2one_cv3 if last_layer.end2end else last_layer.cv3)]


def _picture(result: Results) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(result.orig_img[..., ::-1])).permute(2, 0, 1) / 255


class _CapturingPredictor:
    """Mixed into the model's own predictor class."""

    ood_views: Collection[str]
    ood_on_batch: OnBatch
    ood_end2end: bool
    args: Any
    model: Any

    @cached_property
    def _listened(self) -> tuple[list[Any], list[tuple[str, Tap]]]:
        network = self.model.model
        return _classifiers(network.model[-1]), feature_taps(network, network.model[-1].f)

    def setup_model(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("_listened", None)
        super().setup_model(*args, **kwargs)  # type: ignore[misc]

    def inference(self, pixels: Tensor, *args: Any, **kwargs: Any) -> Any:
        network = self.model.model
        last_layer = network.model[-1]
        if self.args.augment or self.args.compile or getattr(last_layer, "end2end", False) != self.ood_end2end:
            raise OODError(
                "Test-time augmentation (`augment`), `compile` and switching NMS on or off are not supported. "
                "To predict without NMS, set `model.overrides['nms'] = False` before fitting and wrapping."
            )
        self._capture = Capture(self._listened[0], last_layer.nc, self._listened[1], self.ood_views)
        with self._capture.recording():
            return super().inference(pixels, *args, **kwargs)  # type: ignore[misc]

    def construct_result(self, kept: Tensor, *args: Any, **kwargs: Any) -> Results:
        """The stock step only rescales corners, in place. Watching its many small writes would be most of the cost."""
        construct = super().construct_result  # type: ignore[misc]
        if construct.__func__ is not _RESCALE_ONLY:
            return construct(kept, *args, **kwargs)
        with self._capture.trace.paused():
            result = construct(kept, *args, **kwargs)
        result.boxes.data = kept[:, :6]  # the same view, now followed
        return result

    def postprocess(self, predictions: Any, pixels: Tensor, *args: Any, **kwargs: Any) -> list[Results]:
        capture = self._capture
        raw = predictions
        while isinstance(raw, tuple | list):  # it comes with the feature maps, or with the masks' prototypes
            raw = raw[0]
        # NMS turns these into corners in place.
        candidates = raw[:, :4].clone() if "support" in self.ood_views else None
        with capture.trace:
            results = super().postprocess(predictions, pixels, *args, **kwargs)  # type: ignore[misc]
            confidences = [result.boxes.conf for result in results]
        del self._capture
        height, width = pixels.shape[-2:]
        stretched = hasattr(self.model.model.model[-1], "dec_score_head")  # RT-DETR does not letterbox
        found = []
        for index, (result, scores) in enumerate(zip(results, confidences, strict=True)):
            boxes, (rows, columns) = result.boxes.xyxy, result.orig_shape
            x, y = (width / columns, height / rows) if stretched else (min(width / columns, height / rows),) * 2
            own = scaled(boxes, x, y) + boxes.new_tensor([width - x * columns, height - y * rows] * 2) / 2
            labels, views = result.boxes.cls.long(), capture.rows(*capture.locate(scores))
            if candidates is not None:
                views["support"] = support(own, labels, candidates[index], raw[index, 4 : 4 + capture.width])
            kept = boxes, scores, labels, views, capture.maps(index)
            picture = partial(_picture, result)
            found.append(Detections(*kept, input_boxes=own, input_size=(height, width), picture=picture))
        return self.ood_on_batch(results, found)


class UltralyticsAdapter(Adapter):
    activation = "sigmoid"

    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        if not isinstance(detector, Model) or not isinstance(detector.model, torch.nn.Module):
            raise OODError("From Ultralytics, pass the `YOLO` or `RTDETR` object of a PyTorch model, not an export.")
        last_layer = self.detector.model.model[-1]
        if detector.task not in ("detect", "segment", "pose") or (
            hasattr(last_layer, "cv4") and detector.task == "detect"
        ):
            raise OODError(
                f"Ultralytics models with a {type(last_layer).__name__} layer are not supported. "
                "Use one with upright boxes and fixed classes."
            )
        self.label_count = last_layer.nc
        names = [str(detector.names[label]) for label in range(last_layer.nc)]
        self.class_names = None if names == list(map(str, range(last_layer.nc))) else names
        self._extractor: Any = None

    @cached_property
    def _end2end(self) -> bool:
        return getattr(self._as_predicted().model[-1], "end2end", False)

    @property
    def views(self) -> Sequence[str]:  # type: ignore[override]
        """Only a model with NMS shows its candidates."""
        has_nms = not (self._end2end or hasattr(self.detector.model.model[-1], "dec_score_head"))
        return (*Adapter.views, "support") if has_nms else Adapter.views

    def check_eval_mode(self) -> None:
        """The predictor sets evaluation mode itself."""

    def weights(self) -> Iterable[Tensor]:
        return list(self._as_predicted().state_dict().values())

    def _as_predicted(self) -> Any:
        """A copy of the network as `predict` would run it: fused, and with or without NMS."""
        settings = self.detector.overrides | {"mode": "predict", "device": self.detector.device, "save": False}
        predictor = self.detector._smart_load("predictor")(overrides=settings)
        predictor.setup_model(copy.deepcopy(self.detector.model), verbose=False)
        return predictor.model.model

    def _twin(self, views: Collection[str], on_batch: OnBatch) -> Any:
        """The same weights behind a predictor of our own, which leaves the user's model and its predictor alone."""
        twin = copy.copy(self.detector)
        twin.predictor, twin.ood_adapter = None, self
        twin.callbacks = {event: list(callbacks) for event, callbacks in twin.callbacks.items()}
        load = self.detector._smart_load
        settings = {"ood_views": views, "ood_on_batch": staticmethod(on_batch), "ood_end2end": self._end2end}
        predictor = type("Predictor", (_CapturingPredictor, load("predictor")), settings)
        twin._smart_load = lambda key: predictor if key == "predictor" else load(key)
        return twin

    def wrap(self, scorer: Scorer) -> Any:
        return self._twin(scorer.views, lambda results, found: self.attach(results, scorer(self.checked(found))))

    def run(self, views: Collection[str], /, *args: Any, **kwargs: Any) -> tuple[Any, list[Detections]]:
        def keep(results: list[Results], found: list[Detections]) -> list[Results]:
            for result, detections in zip(results, found, strict=True):
                vars(result)["ood_detections"] = detections
            return results

        if self._extractor is None or self._extractor[0] != set(views):
            self._extractor = set(views), self._twin(views, keep)
        results = self._extractor[1].predict(*args, **kwargs)
        return results, [vars(result).pop("ood_detections") for result in results]

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        for result, each in zip(output, scores, strict=True):
            result.__class__ = ScoredResults
            vars(result).update(each.fields())
        return output

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        return self.run(views, list(images), conf=min_confidence, verbose=False, device=self.detector.device)[1]
