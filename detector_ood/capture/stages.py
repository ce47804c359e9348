"""The views `backbone` and `mid`, from whatever a trunk returns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

STAGES = "stages"  # the name of the tap on a trunk


def levels(output: Any) -> list[Tensor]:
    """The maps of a trunk or a neck, which may come alone, in a list or by name."""
    output = getattr(output, "feature_maps", output)
    return [output] if isinstance(output, Tensor) else list(output.values() if isinstance(output, Mapping) else output)


def last_stages(output: Any) -> list[list[Tensor]]:
    return [levels(output)[-2:]]


def stage_views(stages: Sequence[Tensor], input_size: Sequence[int]) -> dict[str, list[Tensor]]:
    """As (B, C, H, W). Swin and others give (B, H, W, C), which shows in the axes that have the input's proportions."""
    if any(each.dim() != 4 for each in stages):
        return {}

    def misfit(rows: int) -> float:
        ratio = input_size[1] / input_size[0]
        return sum(abs(math.log(each.shape[rows] / each.shape[rows + 1] * ratio)) for each in stages)

    if misfit(1) + 0.1 < misfit(2):
        stages = [each.permute(0, 3, 1, 2) for each in stages]
    return {name: [each] for name, each in zip(("backbone", "mid"), reversed(stages), strict=False)}


def stage_names(count: int | None) -> tuple[str, ...]:
    """The views of a trunk with so many stages, if that is known."""
    return ("backbone",) if count == 1 else ("backbone", "mid")


def input_channels(trunk: nn.Module) -> int:
    return next((each.in_channels for each in trunk.modules() if isinstance(each, nn.Conv2d)), 3)
