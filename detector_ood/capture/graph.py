"""A detector's boxes and views in steps that trace for any batch, image size and number of boxes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector_ood.capture.views import box_size, covered
from detector_ood.core.views import SIZE

_APART = 7680  # pixels between the boxes of two classes or images, so that one NMS serves all, as in YOLO


class Kept(NamedTuple):
    """All boxes of a batch, image by image."""

    boxes: Tensor  # (N, 4) xyxy, in pixels of the graph's input
    scores: Tensor
    labels: Tensor
    image: Tensor  # (N,) each one's place in the batch
    rows: Mapping[str, Tensor]  # (N, D) views that are ready
    maps: Mapping[str, Sequence[Tensor]]  # (B, C, H, W)
    input_boxes: Tensor  # in pixels of the network's input
    input_size: Tensor  # (2,) its height and width


class Whole(NamedTuple):
    """What an adapter gives for one graph from pixels to boxes."""

    network: nn.Module  # holds the weights
    find: Callable[..., Kept]  # of `inputs`, in order
    inputs: Mapping[str, Tensor]  # an example
    axes: Mapping[str, Mapping[int, str]]  # those of the inputs that may vary
    preparation: Mapping[str, Any]  # how an image becomes the input
    expected: Callable[[], Tensor]  # the detector's own (N,) confidences for the example, or (N, 5) with corners


def pooled(feature_map: Tensor, shares: Tensor, image: Tensor) -> Tensor:
    """As `views.pool`, for a batch whose maps are laid one below the other."""
    batch, _, height, width = feature_map.shape
    centres, halves = (shares[:, :2] + shares[:, 2:]) / 2, (shares[:, 2:] - shares[:, :2]) / 2
    columns, rows = (
        covered(torch.arange(side).float() + 0.5, centres[:, axis, None] * side, halves[:, axis, None] * side)
        for axis, side in enumerate((width, height))
    )
    own = (image[:, None] == torch.arange(batch)).float()
    weights = (own[:, :, None, None] * rows[:, None, :, None] * columns[:, None, None]).flatten(1)
    return (feature_map.transpose(0, 1).flatten(1) @ weights.T).T / (rows.sum(1) * columns.sum(1))[:, None]


def views_in_graph(kept: Kept, names: Collection[str]) -> dict[str, Tensor]:
    shares = (kept.input_boxes / kept.input_size[[1, 0, 1, 0]]).clamp(0, 1)
    return {
        name: box_size(kept.input_boxes)
        if name == SIZE
        else kept.rows[name]
        if name in kept.rows
        else torch.cat([pooled(level, shares, kept.image) for level in kept.maps[name]], 1)
        for name in names
    }


def size_of(pixels: Tensor) -> Tensor:
    return torch._shape_as_tensor(pixels)[-2:].float()


def corners(centres_and_sides: Tensor) -> Tensor:
    centres, sides = centres_and_sides[:, :2], centres_and_sides[:, 2:4]
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def survivors(
    boxes: Tensor, scores: Tensor, labels: Tensor, image: Tensor, batch: Any, iou: float | None, most: int
) -> Tensor:
    """The rows that NMS within each class and image keeps, at most `most` an image, the most confident first."""
    from torchvision.ops import nms  # here: on old torch, importing it also starts any ONNX Runtime

    if iou is None:
        order = scores.sort(descending=True).indices
    else:
        order = nms(boxes + _APART * torch.stack([labels, image, labels, image], 1).float(), scores, iou)
    own = (torch.arange(batch)[:, None] == image[order]).long()
    return order[(own * (own.cumsum(1) <= most)).nonzero()[:, 1]]


def at_cells(levels: Sequence[Tensor], image: Tensor, cells: Tensor, anchors: int = 1) -> Tensor:
    """(N, C) from (B, C, H, W) levels, at cells that are numbered through all of them, each level `anchors` times.

    Narrower levels are padded with zeros. No level is copied or rearranged.
    """
    widest, start, rows = max(int(level.shape[1]) for level in levels), 0, []
    for level in levels:
        channels, count = int(level.shape[1]), level.shape[2] * level.shape[3]
        inside = (start <= cells) & (cells < start + anchors * count)
        first = image * channels * count + (cells - start) * inside.long() % count
        values = level.reshape(-1)[first[:, None] + torch.arange(channels) * count] * inside[:, None]
        rows.append(nn.functional.pad(values, (0, widest - channels)) if channels < widest else values)
        start = start + anchors * count
    return sum(rows[1:], rows[0])
