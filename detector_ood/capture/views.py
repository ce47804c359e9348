"""From `Detections` to their views."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, linear, normalize

from detector_ood.core.detections import Detections, scaled
from detector_ood.core.errors import OODError, listing
from detector_ood.core.precision import full_precision
from detector_ood.core.views import Source, from_source

Embed = Callable[[Sequence[tuple[Tensor, Tensor]]], Tensor]
SCENE_VIEWS = ("mid", "backbone")  # the first that a detector has describes the scene
_SCENE_WIDTH = 256


def pool(feature_maps: Sequence[Tensor], boxes: Tensor) -> list[Tensor]:
    """The mean of each (C, H, W) map over each box, given as shares of the map. Cells count by the area covered."""
    sides = tuple(side for each in feature_maps for side in each.shape[1:])
    mixing, places = _cell_table(sides, boxes.device)
    centres, lengths = (boxes.nan_to_num().clamp(0, 1) @ mixing).chunk(2, 1)
    coverage = covered(places, centres, lengths).split(sides, 1)
    pooled = []
    for feature_map, rows, columns in zip(feature_maps, coverage[::2], coverage[1::2], strict=True):
        weights = (rows[:, :, None] * columns[:, None]).flatten(1)
        pooled.append(linear(weights, feature_map.flatten(1).float()) / weights.sum(1, keepdim=True))
    return pooled


def covered(places: Tensor, centres: Tensor, half_lengths: Tensor) -> Tensor:
    """How much of each cell a span covers. It is at least one cell long, which amounts to bilinear interpolation."""
    return (half_lengths.clamp(min=0.5) + 0.5 - (places - centres).abs()).clamp(0, 1)


def box_size(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1).log().mean(1, keepdim=True)


@lru_cache(64)
def _cell_table(sides: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """For the rows and columns of all maps in turn: from a box to its centre and half-length in cells; their places."""
    axes = torch.cat([torch.eye(2)[1 - index % 2].mul(side / 2).expand(side, 2) for index, side in enumerate(sides)]).T
    mixing = torch.cat([torch.cat([axes, axes]), torch.cat([-axes, axes])], 1)
    return mixing.to(device), torch.cat([torch.arange(0.5, side) for side in sides]).to(device)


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
    by_picture = from_source(Source.PICTURE, names) if embed else []
    with full_precision(batch[0].boxes.device.type):
        images = [_own_views(each, [name for name in names if name not in by_picture]) for each in batch]
        views = (
            images[0] if len(batch) == 1 else {name: torch.cat([each[name] for each in images]) for name in images[0]}
        )
        return views | {name: _embedded(batch, embed, cropped) for name in by_picture if embed}


def _embedded(batch: Sequence[Detections], embed: Embed, cropped: Tensor | None) -> Tensor:
    counts = [len(each) for each in batch]
    cropped = torch.ones(sum(counts), dtype=torch.bool) if cropped is None else cropped
    pairs = zip(batch, cropped.split(counts), strict=True)
    values = embed([(each.picture(), each.in_picture[rows]) for each, rows in pairs if each.picture and rows.any()])
    view = values.new_zeros(len(cropped), values.shape[1])
    view[cropped] = values
    return view


def scene_of(detections: Detections, image: Callable[[], Image]) -> Tensor:
    """A vector for the whole image: a feature map's mean, or for a detector without one, a thumbnail."""
    levels = next((detections.maps[name] for name in SCENE_VIEWS if detections.maps.get(name)), None)
    if levels is None:
        return torch.from_numpy(np.array(image().resize((8, 8), Resampling.BOX))).flatten() / 255
    means = levels[0].float().mean((1, 2))
    return normalize(adaptive_avg_pool1d(means[None], min(len(means), _SCENE_WIDTH)))[0]


def _own_views(detections: Detections, names: Sequence[str]) -> dict[str, Tensor]:
    boxes, (height, width) = detections.in_input.detach().float(), detections.input_size
    levels = {name: detections.maps[name] for name in names if name not in detections.rows and name in detections.maps}
    maps = [level for each in levels.values() for level in each]
    pooled = iter(pool(maps, scaled(boxes, 1 / width, 1 / height)) if maps else ())
    views = {}
    for name in names:
        if name in detections.rows:
            views[name] = detections.rows[name].float()
        elif name in levels:
            own = [next(pooled) for _ in levels[name]]
            views[name] = own[0] if len(own) == 1 else torch.cat(own, 1)
        else:
            views[name] = box_size(boxes)
    return views
