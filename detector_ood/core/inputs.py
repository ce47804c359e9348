"""Checks on the tensors that users hand to a head."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError, listing
from detector_ood.core.views import finite_rows

log = logging.getLogger(__name__)
MAX_LABELS = 100_000


def _on_cpu(values: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(values, Tensor) and values.dtype == dtype and values.is_cpu and not values.requires_grad:
        return values
    return torch.as_tensor(values).detach().to("cpu", dtype)


def checked_views(views: Mapping[str, Any], labels: Any, sizes: Mapping[str, int]) -> tuple[dict[str, Tensor], Tensor]:
    """The views that `sizes` names as float32, and the labels as int64, on the CPU."""
    labels, checked = _on_cpu(labels, torch.long), {}
    if labels.dim() != 1 or (len(labels) and labels.numpy().min() < 0):
        raise OODError(f"The labels should be one number from 0 up for each box; their shape is {tuple(labels.shape)}.")
    for name, size in sizes.items():
        if name not in views:
            raise OODError(
                f"The head reads the views {listing(sizes)}, but {name!r} is missing from {listing(views)}. "
                "If these are records, extract them anew with that view."
            )
        checked[name] = _on_cpu(views[name], torch.float32)
        if checked[name].shape != (len(labels), size):
            raise OODError(
                f"The view {name!r} is {tuple(checked[name].shape)}, but the head needs {(len(labels), size)}: "
                "a row for each label, as wide as at fitting. A head for another detector has to be fitted anew."
            )
    return checked, labels


def checked_boxes(views: Mapping[str, Any], labels: Any, image_ids: Any = None) -> Boxes:
    """Boxes to fit or calibrate on. Those with a non-finite value are left out, and counted."""
    if not isinstance(views, Mapping) or not views or labels is None:
        raise OODError("Give the views by name, such as {'logits': tensor}, and a label for each box.")
    views, labels = checked_views(views, labels, {name: (1, *np.shape(view))[-1] for name, view in views.items()})
    if len(labels) and labels.max() >= MAX_LABELS:
        raise OODError(
            f"The label {int(labels.max()):,} is past the limit of {MAX_LABELS:,}. Number the classes from 0."
        )
    ids = (
        np.arange(len(labels))
        if image_ids is None
        else np.asarray(image_ids.cpu() if torch.is_tensor(image_ids) else image_ids)
    )
    if ids.shape != labels.shape:
        raise OODError(f"There are {len(labels):,} labels but {ids.size:,} image ids. Give one for each box.")
    ids = ids.astype(np.int64) if ids.dtype.kind in "iu" else np.unique(ids, return_inverse=True)[1]
    return only_finite(Boxes(views, labels, torch.from_numpy(ids)))


def only_finite(boxes: Boxes) -> Boxes:
    finite = finite_rows(boxes.views)
    if finite.all():
        return boxes
    log.warning("%d of %d boxes have non-finite views and are left out", (~finite).sum(), len(finite))
    return boxes[finite]
