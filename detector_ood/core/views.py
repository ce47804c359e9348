"""A view is one vector a box. This table is the only place that says what sets one view apart from another."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor


class Source(Enum):
    ROW = auto()  # the box's own row of the classifier's input or output
    MAP = auto()  # feature maps, averaged over the box
    BOX = auto()  # the box's corners, so every detector has it
    PICTURE = auto()  # a second network on the box's crop. It runs only when asked for, and is never done without.
    JOINT = auto()  # made by the score itself, from its other views


class View(NamedTuple):
    source: Source
    by_direction: bool = True  # its length says nothing, so terms get it scaled to 1
    is_level: bool = False  # it is higher for a more familiar box
    is_evidence: bool = True  # if not, no term reads it, and terms are corrected for it


LOGITS, SIZE, JOINT = "logits", "size", "joint"
VIEWS = {
    LOGITS: View(Source.ROW, by_direction=False),
    "support": View(Source.ROW, by_direction=False, is_level=True),
    "head": View(Source.ROW),
    "neck": View(Source.MAP),
    "backbone": View(Source.MAP),
    "mid": View(Source.MAP),
    SIZE: View(Source.BOX, by_direction=False, is_evidence=False),
    "encoder": View(Source.PICTURE),
}
_SPECIAL = VIEWS | {JOINT: View(Source.JOINT, by_direction=False)}
_USERS_OWN = View(Source.ROW)


def view(name: str) -> View:
    return _SPECIAL.get(name, _USERS_OWN)


def from_source(source: Source, names: Iterable[str] = VIEWS) -> list[str]:
    return [name for name in names if view(name).source is source]


def evidence(names: Iterable[str]) -> list[str]:
    return [name for name in names if view(name).is_evidence]


def needs_encoder(names: Iterable[str]) -> bool:
    return bool(from_source(Source.PICTURE, names))


def finite_rows(views: Mapping[str, Tensor]) -> Tensor:
    """Which boxes have only finite values in their views."""
    return torch.stack([values.sum(1) for values in views.values()]).sum(0).abs() < torch.inf
