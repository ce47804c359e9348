"""One image's kept boxes, and their views."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from detector_ood.errors import OODError, listing

VIEWS = ("logits", "head", "neck", "backbone", "mid", "size", "encoder")
Embed = Callable[[Sequence[tuple[Tensor, Tensor]]], Tensor]


@dataclass(frozen=True)
class Detections:
    """Parallel arrays, one row a box, and what is needed to compute further views of those boxes."""

    boxes: Tensor  # (N, 4) xyxy, in pixels of the image as it was given
    scores: Tensor
    labels: Tensor
    rows: Mapping[str, Tensor]  # (N, D) views that are ready: `logits`, `head`
    maps: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # (C, H, W) maps to pool: `neck`, `backbone`
    input_boxes: Tensor | None = None  # the boxes in pixels of the network's input, which the maps cover
    input_size: Sequence[int] = (1, 1)  # its height and width, padding included
    picture: Callable[[], Tensor] | None = None  # gives (3, H, W) RGB in [0, 1], for `encoder`
    picture_boxes: Tensor | None = None  # the boxes in pixels of that picture, where they differ from `boxes`

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, keep: Tensor) -> "Detections":
        columns = {name: value[keep] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, rows={name: rows[keep] for name, rows in self.rows.items()}, **columns)  # type: ignore[arg-type]

    def with_boxes(self, boxes: Tensor) -> "Detections":
        """The same detections, with `boxes` in another frame."""
        return replace(self, boxes=boxes, picture_boxes=_or(self.picture_boxes, self.boxes))

    @property
    def available_views(self) -> list[str]:
        pooled = (name for name, maps in self.maps.items() if maps)
        return [*self.rows, *pooled, "size", *["encoder"] * bool(self.picture)]


def scaled(boxes: Tensor, x: float, y: float) -> Tensor:
    return boxes.detach().float() * boxes.new_tensor([x, y, x, y], dtype=torch.float32)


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
def views_of(batch: Sequence[Detections], names: Collection[str], embed: Embed | None = None) -> dict[str, Tensor]:
    """The named views of all boxes of a batch, as (N, D) float32."""
    if missing := [name for name in names if name not in batch[0].available_views]:
        raise OODError(
            f"The detector gave no view {listing(missing)}. Either it has no such part, so fit a flow without that "
            "view, or the part runs inside compiled code, so compile only the backbone's body."
        )
    views = {}
    with torch.autocast(batch[0].boxes.device.type, enabled=False):
        for name in names:
            if name == "encoder" and embed:
                scenes = [(each.picture, _or(each.picture_boxes, each.boxes)) for each in batch if len(each)]
                views[name] = embed([(picture(), boxes) for picture, boxes in scenes if picture])
            else:
                views[name] = torch.cat([_view(each, name) for each in batch])
    return views


def _or(boxes: Tensor | None, default: Tensor) -> Tensor:
    return default if boxes is None else boxes


def _view(detections: Detections, name: str) -> Tensor:
    if name in detections.rows:
        return detections.rows[name].float()
    boxes = _or(detections.input_boxes, detections.boxes).float()
    if name == "size":
        return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1).log().mean(1, keepdim=True)
    shares = scaled(boxes, 1 / detections.input_size[1], 1 / detections.input_size[0])
    return torch.cat([pool(level, shares) for level in detections.maps[name]], dim=1)
