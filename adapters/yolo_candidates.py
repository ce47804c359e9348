"""The prediction of a YOLO with anchors: a row for each (anchor, y, x) cell, level by level."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from detector_ood.capture import Capture, Detections
from detector_ood.capture.support import FAINTEST, support
from detector_ood.core.detections import Rows

_BOX_COLUMNS = 4  # the `logits` view is what follows them: objectness, then the classes


class Candidates:
    """Make it before NMS, which may overwrite the prediction, and run NMS under `capture.trace`."""

    def __init__(self, capture: Capture, prediction: Tensor) -> None:
        self._capture, self._count = capture, prediction[0].numel()
        self._heard = (
            [each[each[:, 4] > FAINTEST] for each in prediction.detach()] if "support" in capture.views else []
        )
        capture.mark(prediction)

    def kept(
        self, image: int, raw: Sequence[Tensor], kept: Tensor, scores: Tensor, input_boxes: Tensor, **frames: Any
    ) -> Detections:
        """From one image's rows after NMS. `scores` is their fifth column, taken under the trace."""
        capture, labels = self._capture, kept[:, 5].long()
        candidates, columns = np.divmod(capture.origins(scores) % self._count, capture.width)
        levels = [each[image] for each in capture.tapped["levels"]]
        rows = _rows(candidates, [each[image] for each in raw], levels if "head" in capture.views else None)
        if self._heard:
            heard = self._heard[image].float()
            rows["support"] = support(input_boxes, labels, heard[:, :4].T, class_confidences(heard).T)
        views = Rows(rows, columns - _BOX_COLUMNS), {**capture.maps(image), "neck": levels}
        return Detections(kept[:, :4], scores, labels, *views, input_boxes=input_boxes, **frames)


def class_confidences(candidates: Tensor) -> Tensor:
    objectness, classes = candidates[:, 4:5], candidates[:, 5:]
    return objectness * classes if classes.shape[1] > 1 else objectness  # a lone class's logit is not trained


def _rows(candidates: np.ndarray, raw: Sequence[Tensor], levels: Sequence[Tensor] | None) -> dict[str, Tensor]:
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
