"""One image's kept boxes, with what is needed to compute their views."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.errors import OODError
from detector_ood.core.views import Source, from_source


class Rows(dict[str, Tensor]):
    """(N, D) views read at traced candidates. `columns` says which of its logits each box's score came from."""

    def __init__(self, views: Mapping[str, Tensor], columns: np.ndarray) -> None:
        super().__init__(views)
        self.columns = columns


@dataclass(frozen=True)
class Detections:
    """Parallel arrays, one row a box."""

    boxes: Tensor  # (N, 4) xyxy, in pixels of the image as it was given
    scores: Tensor
    labels: Tensor
    rows: Mapping[str, Tensor]  # (N, D) views that are ready
    maps: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # (C, H, W) maps to average over each box
    _: KW_ONLY
    input_boxes: Tensor | None = None  # the boxes in pixels of the network's input, where they differ from `boxes`
    input_size: Sequence[int] = (1, 1)  # its height and width, padding included. The maps cover it.
    picture: Callable[[], Tensor] | None = None  # gives (3, H, W) RGB in [0, 1], for a second network
    pixels: np.ndarray | None = None  # the same picture as (H, W, C) bytes, where `picture` would have to convert it
    picture_boxes: Tensor | None = None  # the boxes in pixels of that picture, where they differ from `boxes`

    def __post_init__(self) -> None:
        count = len(self.boxes)
        corners = {"boxes": self.boxes, "input_boxes": self.input_boxes, "picture_boxes": self.picture_boxes}
        wrong = [name for name, each in corners.items() if each is not None and each.shape != (count, 4)]
        wrong += [name for name in ("scores", "labels") if getattr(self, name).shape != (count,)]
        wrong += [name for name, each in self.rows.items() if each.dim() != 2 or len(each) != count]
        wrong += [name for name, levels in self.maps.items() if any(each.dim() != 3 for each in levels)]
        if wrong:
            raise OODError(
                f"The adapter's `Detections` have {', '.join(wrong)} of the wrong shape. For N boxes, corners are "
                "(N, 4), scores and labels (N,), rows (N, D), and each map is (C, H, W)."
            )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, keep: Tensor) -> "Detections":
        columns = {name: value[keep] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, rows={name: rows[keep] for name, rows in self.rows.items()}, **columns)  # type: ignore[arg-type]

    def with_boxes(self, boxes: Tensor) -> "Detections":
        """The same detections, with `boxes` in another frame."""
        return replace(self, boxes=boxes, input_boxes=self.in_input, picture_boxes=self.in_picture)

    def picture_rows(self, count: int) -> np.ndarray | None:
        """(C, R, W) about so many rows of the picture, evenly spread."""
        if self.pixels is not None:
            return (
                self.pixels[:: max(len(self.pixels) // count, 1)].transpose(2, 0, 1).astype(np.float32, order="C") / 255
            )
        if self.picture is None:
            return None
        picture = self.picture().detach()
        return picture[:, :: max(picture.shape[1] // count, 1)].float().cpu().numpy()

    @property
    def in_input(self) -> Tensor:
        return self.boxes if self.input_boxes is None else self.input_boxes

    @property
    def in_picture(self) -> Tensor:
        return self.boxes if self.picture_boxes is None else self.picture_boxes

    @property
    def available_views(self) -> list[str]:
        pooled = [name for name, levels in self.maps.items() if levels]
        cropped = from_source(Source.PICTURE) if self.picture else []
        return [*self.rows, *pooled, *from_source(Source.BOX), *cropped]


def letterboxed(boxes: Tensor, image_size: Sequence[int], input_size: Sequence[int]) -> Tensor:
    """An image's boxes, once it is scaled to fit the input and centred in it. Sizes are height and width."""
    gain = min(input_size[0] / image_size[0], input_size[1] / image_size[1])
    top, left = ((outer - gain * inner) / 2 for outer, inner in zip(input_size, image_size, strict=True))
    return torch.add(boxes.new_tensor([left, top, left, top], dtype=torch.float32), boxes.detach(), alpha=gain)


def scaled(boxes: Tensor, x: float, y: float) -> Tensor:
    return boxes.detach().float() * boxes.new_tensor([x, y, x, y], dtype=torch.float32)
