"""Ultralytics YOLO (v8 and newer) and RT-DETR, through `model.predict` and `Results`."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from ultralytics.engine.model import Model
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.nn.tasks import BaseModel
from ultralytics.utils import DEFAULT_CFG, DEFAULT_CFG_DICT

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.graph import Whole
from detector_ood.capture.support import support
from detector_ood.capture.wrapped import Scorer, Scoring, twin_of
from detector_ood.core.detections import letterboxed, scaled
from detector_ood.core.errors import OODError
from detector_ood.core.scores import TRACK_FIELD, Scores
from detector_ood.core.tracing import refusal, refuse_tracing
from detector_ood.stream.glimpses import Glimpses
from detector_ood.stream.tracks import NO_ID, Tracks
from detector_ood_adapters.ultralytics_graph import classifiers, whole_ultralytics
from detector_ood_adapters.ultralytics_results import ScoredResults, old_rows
from detector_ood_adapters.yolo_graph import Nms
from detector_ood_adapters.yolo_layers import feature_taps

_RESCALE_ONLY = DetectionPredictor.construct_result
OnBatch = Callable[[list[Results], list[Detections]], list[Results]]


def _picture(result: Results) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(result.orig_img[..., 2::-1])).permute(2, 0, 1) / 255


class _CapturingPredictor:
    """Mixed into the model's own predictor class."""

    ood_views: Collection[str]
    ood_on_batch: OnBatch
    ood_end2end: bool
    _capture: Capture | None = None
    ood_on_tracked: Callable[[Any, Results, Tensor, Detections], None]
    args: Any
    results: list[Results]
    trackers: list[Any]
    dataset: Any
    model: Any

    @cached_property
    def _listened(self) -> tuple[list[Any], list[tuple[str, Tap]]]:
        network = self.model.model
        return classifiers(network.model[-1]), feature_taps(network, network.model[-1].f)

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
        if self._capture is None or construct.__func__ is not _RESCALE_ONLY:
            return construct(kept, *args, **kwargs)
        with self._capture.trace.paused():
            result = construct(kept, *args, **kwargs)
        result.boxes.data = kept[:, :6]  # the same view, now followed
        return result

    def postprocess(self, predictions: Any, pixels: Tensor, *args: Any, **kwargs: Any) -> list[Results]:
        if (capture := self._capture) is None:  # a tracker is having a second look, with a looser NMS
            return super().postprocess(predictions, pixels, *args, **kwargs)  # type: ignore[misc]
        raw = predictions
        while isinstance(raw, tuple | list):  # it comes with the feature maps, or with the masks' prototypes
            raw = raw[0]
        # NMS turns these into corners in place.
        candidates = raw[:, :4].clone() if "support" in self.ood_views else None
        with capture.trace:
            results = super().postprocess(predictions, pixels, *args, **kwargs)  # type: ignore[misc]
            confidences = [result.boxes.conf for result in results]
        self._capture = None
        height, width = pixels.shape[-2:]
        stretched = hasattr(self.model.model.model[-1], "dec_score_head")  # RT-DETR does not letterbox
        found = []
        for index, (result, scores) in enumerate(zip(results, confidences, strict=True)):
            boxes, (rows, columns) = result.boxes.xyxy, result.orig_shape
            own = (
                scaled(boxes, width / columns, height / rows)
                if stretched
                else letterboxed(boxes, (rows, columns), (height, width))
            )
            labels, views = result.boxes.cls.long(), capture.rows(*capture.locate(scores))
            if candidates is not None:
                views["support"] = support(own, labels, candidates[index], raw[index, 4 : 4 + capture.width])
            kept = boxes, scores, labels, views, capture.maps(index)
            picture = partial(_picture, result)
            found.append(
                Detections(
                    *kept,
                    input_boxes=own,
                    input_size=(height, width),
                    picture=picture,
                    pixels=result.orig_img[..., 2::-1],
                )
            )
        if self.args.mode == "track":  # the tracker comes first, so that a second network can skip known tracks
            self._untracked = [(result.boxes.data, each) for result, each in zip(results, found, strict=True)]
            return results
        return self.ood_on_batch(results, found)

    def run_callbacks(self, event: str) -> None:
        super().run_callbacks(event)  # type: ignore[misc]
        if event == "on_predict_postprocess_end" and self.args.mode == "track":
            for index, (result, (rows, found)) in enumerate(zip(self.results, self._untracked, strict=True)):
                self.ood_on_tracked(self.trackers[index if self.dataset.mode == "stream" else 0], result, rows, found)
            self._untracked = []


class _CapturingModel:
    """The same weights behind a predictor of our own, which leaves the user's model and its predictor alone."""

    ood_adapter: "UltralyticsAdapter"
    ood_views: Collection[str]

    def ood_on_batch(self, results: list[Results], found: list[Detections]) -> list[Results]:
        for result, detections in zip(results, found, strict=True):
            vars(result)["ood_detections"] = detections
        return results

    def _capturing(self, predictor: type) -> type:
        classes = vars(self).setdefault("_predictor_classes", {})
        if predictor not in classes:
            settings = {"ood_views": self.ood_views, "ood_end2end": self.ood_adapter.end2end}
            classes[predictor] = type(
                "Predictor",
                (_CapturingPredictor, predictor),
                settings | {name: getattr(self, name, None) for name in ("ood_on_batch", "ood_on_tracked")},
            )
        return classes[predictor]

    def _smart_load(self, key: str) -> Any:
        found = super()._smart_load(key)  # type: ignore[misc]
        return self._capturing(found) if key == "predictor" else found

    def predict(self, source: Any = None, stream: bool = False, predictor: Any = None, **kwargs: Any) -> Any:
        refuse_tracing()
        return super().predict(source, stream, predictor and self._capturing(predictor), **kwargs)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"predictor": None, "_predictor_classes": {}}


class _ScoredModel(Scoring, _CapturingModel):
    track_threshold: float | None = None  # that of a calibrated `Tracks`

    def export(self, format: str = "torchscript", **settings: Any) -> str:
        """Writes `NAME.ood.onnx` beside the weights, with NMS and the fields, for any batch and image size."""
        # The graph takes any batch and size, and runs anywhere.
        met: dict[str, Any] = dict.fromkeys(("imgsz", "batch", "dynamic", "simplify", "device", "verbose"), ...)
        met |= {"nms": True, "opset": 17, "half": False, "int8": False}
        if str(format).lower() != "onnx":
            raise OODError(
                f"The format {format!r} would lose the flags. Use format='onnx', or export the bare detector."
            )
        if not self.ood_adapter.exports_whole:
            raise OODError(
                "This model cannot be exported whole. `model.export_onnx(path)` writes a graph for its feature maps."
            )
        path = str(
            Path(self.ood_adapter.detector.ckpt_path or self.ood_adapter.detector.model_name).with_suffix(".ood.onnx")
        )
        self.export_onnx(path, **{name: each for name, each in settings.items() if met.get(name) not in (..., each)})
        return path

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """torch's exporter calls `train(False)`, which Ultralytics would take for a request to start training."""
        if args and isinstance(args[0], bool):
            raise refusal()
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def ood_on_tracked(self, tracker: Any, result: Results, untracked: Tensor, found: Detections) -> None:
        """What we keep of a camera lives on its tracker, and starts afresh when that does."""
        settings = self.false_alarm_rate, self.track_threshold
        if tracker.frame_id <= 1 or getattr(tracker, "ood_settings", None) != settings:
            tracks = Tracks(self.ood_scorer.head, self.false_alarm_rate, threshold=self.track_threshold)
            tracker.ood_settings, tracker.ood_state = settings, (tracks, Glimpses())
        tracks, glimpses = tracker.ood_state
        ids = result.boxes.id.int().tolist() if result.boxes.is_track else [NO_ID] * len(result)
        by_row = dict(zip(old_rows(untracked, result.boxes.data).tolist(), ids, strict=True))
        glimpses.of_frame([by_row.get(row, NO_ID) for row in range(len(found))])
        [scores] = self.ood_scorer(self.ood_adapter.checked([found]), glimpses)
        result.__class__ = ScoredResults
        result.attach(scores.fields(), untracked)
        result.attach({TRACK_FIELD: tracks.update(ids, result.ood_p_value)})

    def ood_on_batch(self, results: list[Results], found: list[Detections]) -> list[Results]:
        return self.ood_adapter.attach(results, self.ood_scorer(self.ood_adapter.checked(found)))


class UltralyticsAdapter(Adapter):
    activation = "sigmoid"
    arrays_are_bgr = True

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
        self.class_names = [str(detector.names[label]) for label in range(last_layer.nc)]
        self.channels = self.network.yaml.get("channels", 3)
        self._extractor: Any = None

    def __getstate__(self) -> dict[str, Any]:
        detector = copy.copy(self.detector)
        detector.predictor = None  # it holds a lock
        return vars(self) | {"detector": detector}

    @property
    def network(self) -> Any:
        return self.detector.model

    @property
    def preparation(self) -> dict[str, str]:
        size = np.ravel(self.detector.overrides.get("imgsz", DEFAULT_CFG.imgsz))
        return {"imgsz": "x".join(dict.fromkeys(map(str, size)))}

    @cached_property
    def end2end(self) -> bool:
        return getattr(self._as_predicted().model[-1], "end2end", False)

    @property
    def views(self) -> Sequence[str]:  # type: ignore[override]
        """Only a model with NMS shows its candidates."""
        has_nms = not (self.end2end or hasattr(self.detector.model.model[-1], "dec_score_head"))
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

    def _twin(self, kind: type, views: Collection[str], **attributes: Any) -> Any:
        callbacks = {event: list(each) for event, each in self.detector.callbacks.items()}
        own = {"predictor": None, "_predictor_classes": {}, "callbacks": callbacks}
        return twin_of(self.detector, kind, **own, ood_adapter=self, ood_views=views, **attributes)

    def wrap(self, scorer: Scorer) -> Any:
        return self._twin(_ScoredModel, scorer.views, ood_scorer=scorer)

    def run(self, views: Collection[str], /, *args: Any, **kwargs: Any) -> tuple[Any, list[Detections]]:
        if self._extractor is None or self._extractor[0] != (set(views), self.weights_stamp()):
            self._extractor = (set(views), self.weights_stamp()), self._twin(_CapturingModel, views)
        results = self._extractor[1].predict(*args, **kwargs)
        return results, [vars(result).pop("ood_detections") for result in results]

    @property
    def classifier_names(self) -> list[str]:
        return [name for name, each in self.network.named_modules() if each in classifiers(self.network.model[-1])]

    @property
    def exports_whole(self) -> bool:
        return self.detector.task == "detect" and not hasattr(self.network.model[-1], "dec_score_head")

    def whole_graph(self, views: Collection[str], example: Any, **settings: Any) -> Whole | None:
        own = (
            DEFAULT_CFG_DICT
            | {"conf": 0.25}
            | {key: each for key, each in self.detector.overrides.items() if each is not None}
        )
        if not self.exports_whole:
            return None
        if own["agnostic_nms"] or own["classes"] is not None:
            raise OODError(
                "`agnostic_nms` and `classes` cannot be exported. Turn them off, and filter the graph's boxes."
            )
        nms = Nms(own["conf"], None if self.end2end else own["iou"], own["max_det"]).changed(settings)
        options = {name: value for name, value in nms._asdict().items() if value is not None} | {
            "verbose": False,
            "device": "cpu",
        }
        twin, seen = self._twin(_CapturingModel, ["logits"]), []
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, args: seen.extend(args[:1] * isinstance(module, BaseModel))
        ):
            results = twin.predict(
                np.zeros((256, 320, self.channels), np.uint8) if example is None else example, **options | {"batch": 1}
            )
        pixels = seen[-1].float().clone()
        expected = torch.cat([each.boxes.conf for each in results[-len(pixels) :]])
        return whole_ultralytics(self._as_predicted(), views, pixels, nms, lambda: expected, own["imgsz"])

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        for result, each in zip(output, scores, strict=True):
            result.__class__ = ScoredResults
            result.attach(each.fields())
        return output

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        # It would drop a picture's fourth channel, but takes an array as OpenCV reads one.
        sources = [np.asarray(image)[..., [2, 1, 0, 3]] if image.mode == "RGBA" else image for image in images]
        return self.run(views, sources, conf=min_confidence, verbose=False)[1]
