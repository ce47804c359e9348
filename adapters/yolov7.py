"""YOLOv7. Its NMS is outside the model, so the fields come from `model.run_nms`."""

import copy
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.graph import Whole
from detector_ood.capture.wrapped import Scorer, WrappedDetector
from detector_ood.core.errors import OODError, require
from detector_ood.core.names import names_by_label
from detector_ood.core.scores import Scores
from detector_ood.core.tracing import is_compiling, refuse_tracing
from detector_ood.data.memory import from_memory
from detector_ood_adapters.yolo_candidates import Candidates, class_confidences
from detector_ood_adapters.yolo_graph import Heard, frozen, rows_above, whole_yolo
from detector_ood_adapters.yolo_graph import Nms as NmsSettings
from detector_ood_adapters.yolo_layers import feature_taps

Nms = Callable[..., list[Tensor]]

# What each prediction's forward pass left behind, for as long as the caller keeps that prediction.
_passes = WeakIdKeyDictionary()


class YOLOv7Adapter(Adapter):
    """For fitting, images are letterboxed to `model.imgsz`, or to 640 pixels if the model has no such attribute."""

    activation = "sigmoid"
    views = (*Adapter.views, "support")
    clips_boxes = False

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

    def _example_pixels(self, example: Any) -> Tensor:
        if isinstance(example, Tensor):
            return example.detach().float().cpu()
        pictures = [
            each.picture(self.image_mode)
            for each in from_memory([Image.new("RGB", (320, 256)) if example is None else example])
        ]
        return self._letterboxed(pictures[:1]).float().cpu()

    def _usual_nms(self) -> NmsSettings:
        return NmsSettings()

    def whole_graph(self, views: Collection[str], example: Any, **settings: Any) -> Whole:
        twin, nms, pixels = copy.copy(self), self._usual_nms().changed(settings), self._example_pixels(example)
        twin.detector = network = frozen(self.network)
        twin.last_layer = last = network.model[-1]
        last.dynamic, last.inplace = True, False  # YOLOv5's

        def capture() -> Capture:
            if hasattr(last, "convert"):  # YOLOv7 keeps the grid of its last call, which the graph would keep for ever
                last.grid = [torch.zeros(1)] * last.nl
            return twin._capture(views)

        def hear(capture: Capture, output: Any, least: float) -> Heard:
            places, image, cells = rows_above(output[0][..., 4], least)
            rows = output[0].flatten(0, 1)[places]
            logits = partial(_logits_at, twin._raw(capture, output))
            return Heard(image, cells, rows[:, :4], class_confidences(rows), logits)

        def expected() -> Tensor:
            kept = self._tools()[1](
                network(pixels)[0], nms.conf, nms.iou, **({} if hasattr(last, "convert") else {"max_det": nms.max_det})
            )
            return torch.cat([each[: nms.max_det, 4] for each in kept])

        return whole_yolo(network, capture, hear, pixels, nms, expected, {"size": self.size}, last.na, self.clips_boxes)

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        return output, list(scores)

    def wrap(self, scorer: Scorer) -> "WrappedYOLOv7":
        return WrappedYOLOv7(self, scorer)

    def _tools(self) -> tuple[Any, Nms, Any]:
        """The repository's own letterboxing, NMS, and way back to the image's pixels."""
        general = require("utils.general")
        return require("utils.datasets").letterbox, general.non_max_suppression, general.scale_coords

    def _letterboxed(self, images: Sequence[Image.Image]) -> Tensor:
        options = {"auto": len({image.size for image in images}) == 1, "stride": int(self.network.stride.max())}
        boxed = [np.atleast_3d(self._tools()[0](np.asarray(each), self.size, **options)[0]) for each in images]
        return self.as_input(torch.from_numpy(np.stack(boxed)).permute(0, 3, 1, 2).contiguous()) / 255

    def detect(self, images: Sequence[Image.Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        (_, nms, unscale), pixels = self._tools(), self._letterboxed(images)
        _, found = self.run(views, nms, self.forward(views, pixels)[0], min_confidence)
        return [
            each.with_boxes(unscale(pixels.shape[2:], each.boxes.float().clone(), image.size[::-1]))
            for each, image in zip(found, images, strict=True)
        ]


def _logits_at(raw: Sequence[Tensor], image: Tensor, cells: Tensor) -> Tensor:
    rows, start = [], 0
    for level in raw:
        count = level.shape[1] * level.shape[2] * level.shape[3]
        inside = (start <= cells) & (cells < start + count)
        rows.append(level.flatten(0, 3)[image * count + (cells - start) * inside.long()][:, 4:] * inside[:, None])
        start = start + count
    return sum(rows[1:], rows[0])


class WrappedYOLOv7(WrappedDetector):
    ood_adapter: YOLOv7Adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own output. Pass its first item to `run_nms`, or to your NMS as before."""
        refuse_tracing()
        if is_compiling():
            return torch._dynamo.disable(self.forward)(*args, **kwargs)
        self.ood_adapter.check_eval_mode()
        return self.ood_adapter.forward(self.ood_scorer.views, *args, **kwargs)

    def fuse(self) -> "WrappedYOLOv7":
        """The detector's own would hand back the bare model."""
        self.detector.fuse()
        return self

    def run_nms(self, nms: Nms, prediction: Tensor, *args: Any, **kwargs: Any) -> tuple[list[Tensor], list[Scores]]:
        """`nms(prediction, *args, **kwargs)`, and for each image the scores of the boxes that it kept."""
        return super().forward(nms, prediction, *args, **kwargs)
