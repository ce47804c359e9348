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

from detector_ood.capture import Adapter, Capture, Detections
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.support import FAINTEST, support
from detector_ood.capture.wrapped import Scorer, WrappedDetector
from detector_ood.core.detections import Rows
from detector_ood.core.errors import OODError, require
from detector_ood.core.scores import Scores
from detector_ood_adapters.yolo_layers import feature_taps

Nms = Callable[..., list[Tensor]]
_BOX_COLUMNS = 4  # the `logits` view is what follows them: objectness, then the classes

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
        self.last_layer = detector.model[-1]
        if type(self.last_layer).__name__ not in ("Detect", "IDetect", "IAuxDetect"):
            raise OODError(
                f"YOLOv7 with a {type(self.last_layer).__name__} layer is not supported: "
                "use Detect, IDetect or IAuxDetect."
            )
        self.label_count = self.last_layer.nc
        unnamed = list(detector.names) == [str(label) for label in range(self.label_count)]
        self.class_names = None if unnamed else list(detector.names)

    @property
    def class_columns(self) -> tuple[int, int]:
        return 1, 1 + self.label_count

    def weights(self) -> Iterable[Tensor]:
        # Fused and unfused are one detector. Fusing a second time would apply the implicit layers twice.
        model = self.detector
        if any(hasattr(module, "bn") for module in model.modules()):
            with torch.no_grad(), redirect_stdout(io.StringIO()):
                model = copy.deepcopy(model).float().fuse()
        return [each for each in model.state_dict().values() if each.dim() in (1, 4)]

    def forward(self, views: Collection[str], pixels: Tensor, augment: bool = False, profile: bool = False) -> Any:
        if augment or profile:
            raise OODError("Test-time augmentation (--augment) and profiling are not supported. Turn them off.")
        check_pixel_range(pixels)
        # `ia` adds a constant that fusing moves into the convolution, so `head` is read before it.
        taps = feature_taps(self.detector, self.last_layer.f[: self.last_layer.nl], levels_name="levels")
        capture = Capture([], self.last_layer.no, taps, views)
        with capture.recording():
            output = self.detector(pixels)
        if not (isinstance(output, tuple) and len(output) == 2):
            raise OODError(
                "The model's detection head is set up for export (end2end, include_nms or concat). Turn that off."
            )
        _passes[output[0]] = capture, pixels, output[1][: self.last_layer.nl]
        return output

    def run(
        self, views: Collection[str], /, nms: Nms, prediction: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        if prediction not in _passes:
            raise OODError("`run_nms` needs the very tensor that the wrapped model returned: `model(images)[0]`.")
        capture, pixels, raw = _passes[prediction]
        heard = [each[each[:, 4] > FAINTEST] for each in prediction.detach()] if "support" in views else []
        capture.mark(prediction)
        with capture.trace:
            output = nms(prediction, *args, **kwargs)
            confidences = [kept[:, 4] for kept in output]
        found = []
        for index, (kept, scores) in enumerate(zip(output, confidences, strict=True)):
            candidates, columns = np.divmod(capture.origins(scores) % prediction[0].numel(), self.last_layer.no)
            levels = [each[index] for each in capture.tapped["levels"]]
            rows = _rows(candidates, [each[index] for each in raw], levels if "head" in views else None)
            if heard:
                rows["support"] = _support(kept, heard[index].float())
            found.append(
                Detections(
                    boxes=kept[:, :4],
                    scores=scores,
                    labels=kept[:, 5].long(),
                    rows=Rows(rows, columns - _BOX_COLUMNS),
                    maps={**capture.maps(index), "neck": levels},
                    input_size=pixels.shape[-2:],
                    picture=partial(torch.select, pixels, 0, index),
                )
            )
        return output, found

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        return output, list(scores)

    def wrap(self, scorer: Scorer) -> "WrappedYOLOv7":
        return WrappedYOLOv7(self, scorer)

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        general, datasets = require("utils.general"), require("utils.datasets")
        size, stride = getattr(self.detector, "imgsz", 640), int(self.detector.stride.max())
        same_size = len({image.size for image in images}) == 1
        boxed = [datasets.letterbox(np.asarray(image), size, auto=same_size, stride=stride)[0] for image in images]
        pixels = self.as_input(torch.from_numpy(np.stack(boxed)).permute(0, 3, 1, 2).contiguous()) / 255
        _, found = self.run(views, general.non_max_suppression, self.forward(views, pixels)[0], min_confidence)
        return [
            each.with_boxes(general.scale_coords(pixels.shape[2:], each.boxes.float().clone(), image.size[::-1]))
            for each, image in zip(found, images, strict=True)
        ]


def _support(kept: Tensor, candidates: Tensor) -> Tensor:
    objectness, classes = candidates[:, 4:5], candidates[:, 5:]
    confidences = objectness * classes if classes.shape[1] > 1 else objectness  # a lone class's logit is not trained
    return support(kept[:, :4], kept[:, 5].long(), candidates[:, :4].T, confidences.T)


def _rows(candidates: np.ndarray, raw: Sequence[Tensor], levels: Sequence[Tensor] | None) -> dict[str, Tensor]:
    """The views of rows of the prediction, which lists the (anchor, y, x) cells of `raw` level by level."""
    rows = {"logits": raw[0].new_zeros(len(candidates), raw[0].shape[-1] - _BOX_COLUMNS)}
    if levels:
        rows["head"] = levels[0].new_zeros(len(candidates), max(map(len, levels)))
    start = 0
    for level, logits in enumerate(raw):
        count = logits.shape[:-1].numel()
        if len(boxes := np.flatnonzero((start <= candidates) & (candidates < start + count))):
            anchor, y, x = np.unravel_index(candidates[boxes] - start, logits.shape[:-1])
            rows["logits"][boxes] = logits[anchor, y, x, _BOX_COLUMNS:].detach()
            if levels:
                rows["head"][boxes, : len(levels[level])] = levels[level][:, y, x].T.detach()
        start += count
    return rows


class WrappedYOLOv7(WrappedDetector):
    ood_adapter: YOLOv7Adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own output. Pass its first item to `run_nms`, or to your NMS as before."""
        self.ood_adapter.check_eval_mode()
        return self.ood_adapter.forward(self.ood_scorer.views, *args, **kwargs)

    def run_nms(self, nms: Nms, prediction: Tensor, *args: Any, **kwargs: Any) -> tuple[list[Tensor], list[Scores]]:
        """`nms(prediction, *args, **kwargs)`, and for each image the scores of the boxes that it kept."""
        return super().forward(nms, prediction, *args, **kwargs)
