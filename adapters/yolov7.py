"""YOLOv7. Its NMS is outside the model, so the fields come from `model.run_nms`."""

import copy
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.wrapped import Scorer, WrappedDetector
from detector_ood.core.errors import OODError, require
from detector_ood.core.names import names_by_label
from detector_ood.core.scores import Scores
from detector_ood_adapters.yolo_candidates import Candidates
from detector_ood_adapters.yolo_layers import feature_taps

Nms = Callable[..., list[Tensor]]

# What each prediction's forward pass left behind, for as long as the caller keeps that prediction.
_passes = WeakIdKeyDictionary()


class YOLOv7Adapter(Adapter):
    """For fitting, images are letterboxed to `model.imgsz`, or to 640 pixels if the model has no such attribute."""

    activation = "sigmoid"
    views = (*Adapter.views, "support")

    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        if hasattr(detector, "detect_layer") or getattr(detector, "traced", False):
            raise OODError("A TracedModel hides its feature maps. Wrap the model in place of tracing it (--no-trace).")
        self.last_layer = self.network.model[-1]
        if type(self.last_layer).__name__ not in ("Detect", "IDetect", "IAuxDetect"):
            raise OODError(
                f"A YOLO with a {type(self.last_layer).__name__} layer is not supported: "
                "use Detect, IDetect or IAuxDetect."
            )
        self.label_count = self.last_layer.nc
        names = names_by_label(detector.names)
        self.class_names = None if names == [str(label) for label in range(self.label_count)] else names
        self.channels = self.network.yaml.get("ch", 3)

    @property
    def class_columns(self) -> tuple[int, int]:
        return 1, 1 + self.label_count

    @property
    def size(self) -> Any:
        return getattr(self.detector, "imgsz", 640)

    @property
    def preparation(self) -> dict[str, str]:
        return {"imgsz": str(self.size)}

    def weights(self) -> Iterable[Tensor]:
        # Fused and unfused are one detector. Fusing a second time would apply the implicit layers twice.
        model = self.network
        if any(hasattr(module, "bn") for module in model.modules()):
            with torch.no_grad(), redirect_stdout(io.StringIO()):
                model = copy.deepcopy(model).float().fuse()
        return [each for each in model.state_dict().values() if each.dim() in (1, 4)]

    def _capture(self, views: Collection[str], *taps: tuple[str, Tap]) -> Capture:
        # `ia` adds a constant that fusing moves into the convolution, so `head` is read before it.
        features = feature_taps(self.network, self.last_layer.f[: self.last_layer.nl], levels_name="levels")
        return Capture([], self.last_layer.no, [*features, *taps], views)

    def _raw(self, capture: Capture, output: Any) -> Sequence[Tensor]:
        """Each level's (B, anchors, H, W, 5 + classes), before the sigmoid."""
        if not (isinstance(output, tuple) and len(output) == 2):
            raise OODError(
                "The model's detection head is set up for export (end2end, include_nms or concat). Turn that off."
            )
        return output[1][: self.last_layer.nl]

    def forward(self, views: Collection[str], pixels: Tensor, *args: Any, **options: Any) -> Any:
        if any(args) or any(options.values()):
            raise OODError("Test-time augmentation (--augment) and profiling are not supported. Turn them off.")
        check_pixel_range(pixels)
        capture = self._capture(views)
        with capture.recording():
            output = self.detector(pixels)
        _passes[output[0]] = capture, pixels, self._raw(capture, output)
        return output

    def run(
        self, views: Collection[str], /, nms: Nms, prediction: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        first = prediction[0] if isinstance(prediction, tuple | list) else prediction
        if first not in _passes:
            raise OODError("`run_nms` needs the very tensor that the wrapped model returned: `model(images)[0]`.")
        capture, pixels, raw = _passes[first]
        candidates = Candidates(capture, first)
        with capture.trace:
            output = nms(prediction, *args, **kwargs)
            confidences = [kept[:, 4] for kept in output]
        pictures = (partial(torch.select, pixels, 0, index) for index in range(len(output)))
        return output, [
            candidates.kept(index, raw, kept, scores, kept[:, :4], input_size=pixels.shape[-2:], picture=picture)
            for index, (kept, scores, picture) in enumerate(zip(output, confidences, pictures, strict=True))
        ]

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        return output, list(scores)

    def wrap(self, scorer: Scorer) -> "WrappedYOLOv7":
        return WrappedYOLOv7(self, scorer)

    def _tools(self) -> tuple[Any, Nms, Any]:
        """The repository's own letterboxing, NMS, and way back to the image's pixels."""
        general = require("utils.general")
        return require("utils.datasets").letterbox, general.non_max_suppression, general.scale_coords

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        (letterbox, nms, unscale), stride = self._tools(), int(self.network.stride.max())
        same_size = len({image.size for image in images}) == 1
        boxed = [
            np.atleast_3d(letterbox(np.asarray(each), self.size, auto=same_size, stride=stride)[0]) for each in images
        ]
        pixels = self.as_input(torch.from_numpy(np.stack(boxed)).permute(0, 3, 1, 2).contiguous()) / 255
        _, found = self.run(views, nms, self.forward(views, pixels)[0], min_confidence)
        return [
            each.with_boxes(unscale(pixels.shape[2:], each.boxes.float().clone(), image.size[::-1]))
            for each, image in zip(found, images, strict=True)
        ]


class WrappedYOLOv7(WrappedDetector):
    ood_adapter: YOLOv7Adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own output. Pass its first item to `run_nms`, or to your NMS as before."""
        self.ood_adapter.check_eval_mode()
        return self.ood_adapter.forward(self.ood_scorer.views, *args, **kwargs)

    def run_nms(self, nms: Nms, prediction: Tensor, *args: Any, **kwargs: Any) -> tuple[list[Tensor], list[Scores]]:
        """`nms(prediction, *args, **kwargs)`, and for each image the scores of the boxes that it kept."""
        return super().forward(nms, prediction, *args, **kwargs)
