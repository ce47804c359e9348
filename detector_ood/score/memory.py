"""What a head keeps so that it can be taught later: a sample of familiar boxes, and the examples so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from detector_ood.core.views import view

FAMILIAR = -1  # in place of a name's index
_T = TypeVar("_T", bound="Rows")


def side_by_side(views: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    """(N, D) The views in one vector, those whose length says nothing scaled to 1."""
    return torch.cat([unit(views[name]) if view(name).by_direction else views[name] for name in names], 1)


def unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(1, keepdim=True) + 1e-12).rsqrt()


@dataclass(frozen=True)
class Rows:
    """Parallel tensors, which go into a checkpoint under a prefix."""

    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def state(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": tensor for name, tensor in vars(self).items()}

    @classmethod
    def taken_from(cls: type[_T], state: dict[str, Tensor], prefix: str) -> _T | None:
        return (
            cls(*(state.pop(f"{prefix}.{each.name}") for each in fields(cls))) if f"{prefix}.labels" in state else None
        )


@dataclass(frozen=True)
class Memory(Rows):
    """Held-out familiar boxes, with their scores before any teaching."""

    scores: Tensor
    class_free_scores: Tensor  # by the fallback
    groups: Tensor  # an index that boxes of one image and its copies share
    codes: Tensor  # (N, D) bytes: `side_by_side` of their views
    grid: Tensor  # (2, D) the value of code 0, and the step

    @classmethod
    def of(
        cls, features: Tensor, labels: Tensor, scores: Tensor, class_free_scores: Tensor, groups: Tensor
    ) -> "Memory":
        low, high = features.aminmax(dim=0)
        step = ((high - low) / 255).clamp(min=1e-12)
        codes = ((features - low) / step).round().to(torch.uint8)
        return cls(
            labels, scores, class_free_scores, groups.unique(return_inverse=True)[1], codes, torch.stack([low, step])
        )

    @property
    def features(self) -> Tensor:
        return self.codes * self.grid[1] + self.grid[0]


@dataclass(frozen=True)
class Examples(Rows):
    """Boxes that a person has judged."""

    features: Tensor  # (N, D) float16
    names: Tensor  # an index into the head's taught names, or `FAMILIAR`
    images: Tensor  # hashes, so that evaluation can refuse them

    def __getitem__(self, rows: Any) -> "Examples":
        return replace(self, **{name: tensor[rows] for name, tensor in vars(self).items()})

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))
