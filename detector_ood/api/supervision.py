"""`to_supervision`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from detector_ood.core.errors import OODError, require
from detector_ood.core.scores import ALL_FIELDS, VIEWS_FIELD


def to_supervision(result: Any) -> Any:
    """One image's result of a wrapped model as supervision's `Detections`, with the fields in its `data`."""
    detections_class = require("supervision").Detections
    if isinstance(result, Mapping) and "boxes" in result:
        boxes, scores, labels = (_array(result[name]) for name in ("boxes", "scores", "labels"))
        detections, fields = detections_class(boxes, confidence=scores, class_id=labels), result
    elif hasattr(result, "pred_instances"):
        detections, fields = detections_class.from_mmdetection(result), dict(result.pred_instances.items())
    elif hasattr(result, "orig_img"):
        detections = detections_class.from_ultralytics(result)
        fields = {name: getattr(result, name) for name in ALL_FIELDS if name in vars(result)}
    elif hasattr(result, "ims") and len(result) == 1:
        detections = detections_class.from_yolov5(result)
        fields = {name: vars(result)[name][0] for name in ALL_FIELDS if name in vars(result)}
    else:
        fields = {}
    if "is_ood" not in fields:
        raise OODError(
            f"This {type(result).__name__} is not one image's result of a wrapped model. Of a list, take one item; "
            "from Hugging Face, an item of `model.post_process_object_detection`."
        )
    for name in ALL_FIELDS:
        if name == VIEWS_FIELD and name in fields:
            detections.data |= {f"{name}.{view}": _array(values) for view, values in fields[name].items()}
        elif name in fields:
            detections.data[name] = _array(fields[name])
    return detections


def _array(values: Any) -> np.ndarray:
    if not torch.is_tensor(values):
        return values
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
