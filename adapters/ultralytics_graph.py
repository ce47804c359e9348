"""An Ultralytics detector as one graph."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from detector_ood.capture import Capture, Tap
from detector_ood.capture.graph import Whole, at_cells
from detector_ood_adapters.yolo_graph import Heard, Nms, frozen, rows_above, whole_yolo
from detector_ood_adapters.yolo_layers import feature_taps


def classifiers(last_layer: Any) -> list[Any]:
    if hasattr(last_layer, "dec_score_head"):
        return [last_layer.dec_score_head[last_layer.decoder.eval_idx]]
    return [branch[-1] for branch in (last_layer.one2one_cv3 if last_layer.end2end else last_layer.cv3)]


def whole_ultralytics(
    predicted: Any, views: Collection[str], pixels: Tensor, nms: Nms, expected: Any, size: Any
) -> Whole:
    network = frozen(predicted)
    last = network.model[-1]
    last.dynamic, last.postprocess = True, lambda rows: rows.permute(0, 2, 1)  # the graph keeps the best itself
    taps = feature_taps(network, last.f, levels_name="levels")
    branches = last.one2one_cv3 if last.end2end else last.cv3
    taps += [tap for branch in branches for tap in (("raw", Tap(branch[-1])), ("head inputs", Tap(branch[-2])))]

    def hear(capture: Capture, output: Any, least: float) -> Heard:
        decoded = output[0]  # (B, 4 + classes, cells)
        _, image, cells = rows_above(decoded[:, 4:].amax(1), least)
        rows = at_cells([decoded[..., None]], image, cells)
        boxes = (
            torch.cat([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]], 1)
            if last.end2end
            else rows[:, :4]
        )
        return Heard(image, cells, boxes, rows[:, 4:], partial(at_cells, capture.tapped["raw"]))

    capture = partial(Capture, [], last.nc, taps, views)
    return whole_yolo(network, capture, hear, pixels, nms, expected, {"size": size}, clips=True)
