"""From `Detections` to their views."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, normalize

from detector_ood.core.detections import Detections, scaled
from detector_ood.core.errors import OODError, listing
from detector_ood.core.views import Source, view

Embed = Callable[[Sequence[tuple[Tensor, Tensor]]], Tensor]
SCENE_VIEWS = ("mid", "backbone")  # the first that a detector has describes the scene
_SCENE_WIDTH = 256


def pool(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """The mean of a (C, H, W) map over each box, given as shares of the map. Cells count by the area covered."""
    channels, height, width = feature_map.shape

    def coverage(extent: Tensor, cells: int) -> Tensor:
        # At least one cell wide, which for a small box amounts to bilinear interpolation at its centre.
        low, high = (extent.nan_to_num().clamp(0, 1) * cells).unsqueeze(2).unbind(1)
        offsets = (torch.arange(0.5, cells, device=boxes.device) - (low + high) / 2).abs()
        weights = (((high - low).clamp(min=1) + 1) / 2 - offsets).clamp(0, 1)
        return weights / weights.sum(1, keepdim=True)

    weights = coverage(boxes[:, 1::2], height).unsqueeze(2) * coverage(boxes[:, 0::2], width).unsqueeze(1)
    return weights.flatten(1) @ feature_map.reshape(channels, height * width).float().T


@torch.no_grad()
def views_of(
    batch: Sequence[Detections], names: Collection[str], embed: Embed | None = None, cropped: Tensor | None = None
) -> dict[str, Tensor]:
    """The named views of all boxes of a batch, as (N, D) float32. `embed` sees those of the mask `cropped`, or all."""
    available = batch[0].available_views
    if missing := [name for name in names if name not in available]:
        raise OODError(
            f"The detector gave no view {listing(missing)}. Either it has no such part, so fit a head without that "
            "view, or the part runs inside compiled code, so compile only the backbone's body."
        )
    views = {}
    with torch.autocast(batch[0].boxes.device.type, enabled=False):
        for name in names:
            if view(name).source is Source.PICTURE and embed:
                views[name] = _embedded(batch, embed, cropped)
            else:
                views[name] = torch.cat([_view(each, name) for each in batch])
    return views


def _embedded(batch: Sequence[Detections], embed: Embed, cropped: Tensor | None) -> Tensor:
    counts = [len(each) for each in batch]
    cropped = torch.ones(sum(counts), dtype=torch.bool) if cropped is None else cropped
    pairs = zip(batch, cropped.split(counts), strict=True)
    values = embed([(each.picture(), each.in_picture[rows]) for each, rows in pairs if each.picture and rows.any()])
    view = values.new_zeros(len(cropped), values.shape[1])
    view[cropped] = values
    return view


def scene_of(detections: Detections, image: Image) -> Tensor:
    """A vector for the whole image: a feature map's mean, or for a detector without one, a thumbnail."""
    levels = next((detections.maps[name] for name in SCENE_VIEWS if detections.maps.get(name)), None)
    if levels is None:
        return torch.from_numpy(np.array(image.resize((8, 8), Resampling.BOX))).flatten() / 255
    means = levels[0].float().mean((1, 2))
    return normalize(adaptive_avg_pool1d(means[None], min(len(means), _SCENE_WIDTH)))[0]


def _view(detections: Detections, name: str) -> Tensor:
    if name in detections.rows:
        return detections.rows[name].float()
    boxes = detections.in_input.float()
    if view(name).source is Source.BOX:
        return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1).log().mean(1, keepdim=True)
    shares = scaled(boxes, 1 / detections.input_size[1], 1 / detections.input_size[0])
    return torch.cat([pool(level, shares) for level in detections.maps[name]], dim=1)
