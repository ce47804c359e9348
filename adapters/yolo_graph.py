"""A YOLO with its NMS as steps of one graph. YOLOv5, YOLOv7 and Ultralytics differ only in their last layer."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector_ood.capture import Capture
from detector_ood.capture.graph import Kept, Whole, at_cells, corners, size_of, survivors
from detector_ood.capture.support import FAINTEST, support
from detector_ood.core.errors import OODError, listing


class Nms(NamedTuple):
    conf: float = 0.25
    iou: float | None = 0.45  # None for a model that needs no NMS, and keeps its best pairs of a cell and a class
    max_det: int = 300

    def changed(self, settings: dict[str, Any]) -> "Nms":
        if strange := settings.keys() - self._fields:
            raise OODError(f"There is no setting {listing(strange)}. Choose from {listing(self._fields)}.")
        changed = self._replace(**settings)
        if not (0 <= changed.conf < 1 and 0 <= (changed.iou or 0) <= 1 and changed.max_det >= 1):
            raise OODError(f"`conf` and `iou` are shares between 0 and 1, and `max_det` is at least 1, not {settings}.")
        return changed._replace(iou=None) if self.iou is None else changed


class Heard(NamedTuple):
    """The M candidates of a batch that are worth a look."""

    image: Tensor
    cells: Tensor
    boxes: Tensor  # (M, 4) centres and sides
    confidences: Tensor  # (M, classes)
    logits: Callable[[Tensor, Tensor], Tensor]  # of some images and cells


def frozen(network: nn.Module) -> Any:
    return copy.deepcopy(network).cpu().float().eval().requires_grad_(False)


def rows_above(strength: Tensor, least: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of (B, cells): the places in the flattened batch, the images and the cells."""
    rows = (strength.flatten() > least).nonzero()[:, 0]
    image = torch.div(rows, strength.shape[1], rounding_mode="floor")
    return rows, image, rows - image * strength.shape[1]


def whole_yolo(
    network: nn.Module,
    capture: Callable[[], Capture],
    hear: Callable[[Capture, Any, float], Heard],
    pixels: Tensor,
    nms: Nms,
    expected: Callable[[], Tensor],
    preparation: dict[str, Any],
    anchors: int = 1,
    clips: bool = False,
) -> Whole:
    def find(pixels: Tensor) -> Kept:
        with (taps := capture()).recording(trace=False):
            output = network(pixels)
        heard, size = (
            hear(taps, output, min(FAINTEST, nms.conf) if "support" in taps.views else nms.conf),
            size_of(pixels),
        )
        if nms.iou is None:
            rows, labels = (heard.confidences > nms.conf).nonzero().unbind(1)
            scores = heard.confidences[rows, labels]
        else:
            # ONNX Runtime cannot take the maximum of no rows.
            best, labels = (each[:-1] for each in nn.functional.pad(heard.confidences, (0, 0, 0, 1)).max(1))
            rows = (best > nms.conf).nonzero()[:, 0]
            scores, labels = best[rows], labels[rows]
        boxes, image = corners(heard.boxes[rows]), heard.image[rows]
        kept = survivors(boxes, scores, labels, image, pixels.shape[0], nms.iou, nms.max_det)
        boxes, scores, labels, image, cells = (each[kept] for each in (boxes, scores, labels, image, heard.cells[rows]))
        boxes = boxes.relu().minimum(size[[1, 0, 1, 0]]) if clips else boxes
        views, levels = {"logits": heard.logits(image, cells)}, taps.tapped["levels"]
        if "head" in taps.views:
            views["head"] = at_cells(taps.tapped["head inputs"] or levels, image, cells, anchors)
        if "support" in taps.views:
            views["support"] = support(boxes, labels, heard.boxes.T, heard.confidences.T, image[:, None] == heard.image)
        return Kept(boxes, scores, labels, image, views, {"neck": levels, **taps.tapped}, boxes, size)

    letterbox = {"colours": "RGB", "layout": "NCHW", "white": 1, "resize": "letterbox", "padding": 114 / 255}
    notes = letterbox | preparation | {"multiple_of": int(max(network.stride))} | nms._asdict()  # type: ignore[arg-type]
    return Whole(network, find, {"pixels": pixels}, {"pixels": {0: "batch", 2: "height", 3: "width"}}, notes, expected)
