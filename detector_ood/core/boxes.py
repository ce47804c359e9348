"""The boxes that a fit works on, and ways to divide them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Boxes:
    views: Mapping[str, Tensor]
    labels: Tensor
    images: Tensor  # any id that the boxes of one image share
    photos: Tensor | None = None  # where images are copies of one another: an id that the copies share
    twins: Tensor | None = None  # which rows repeat another box, as found in an altered copy of its image
    checked: bool = True  # if not, no label says that they are familiar, and some may be unknowns
    pairs: Tensor | None = None  # an index that a box shares with its twin

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Boxes":
        columns: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, views={name: view[rows] for name, view in self.views.items()}, **columns)

    @property
    def is_twin(self) -> Tensor:
        return torch.zeros(len(self), dtype=torch.bool) if self.twins is None else self.twins

    @property
    def group_ids(self) -> Tensor:
        return self.images if self.photos is None else self.photos

    @property
    def one_image_dominates(self) -> bool:
        """Then too little would be left if it were held out."""
        return bool(self.groups.bincount().max() > 0.75 * len(self))

    @property
    def groups(self) -> Tensor:
        """An index from 0 that boxes share if they must be held out together."""
        return self.group_ids.unique(return_inverse=True)[1]


def folds_by_image(boxes: Boxes, count: int, seed: int) -> Tensor:
    """One of at most `count` folds for each box. An image's boxes stay together, and folds are about equal by class."""
    image = torch.arange(len(boxes)) if boxes.one_image_dominates else boxes.groups
    image_count = int(image.max()) + 1
    count = min(count, image_count)
    # Images are lined up by their rarest class and then by their number of boxes, and dealt out in turn.
    frequency = boxes.labels.bincount()[boxes.labels] * (int(boxes.labels.max()) + 1) + boxes.labels
    rarest = torch.zeros(image_count, dtype=torch.long).scatter_reduce(0, image, frequency, "amin", include_self=False)
    shuffle = np.random.default_rng(seed).random(image_count)
    order = np.lexsort((image.bincount().numpy() * (1 + shuffle), rarest.numpy()))
    fold = torch.empty(image_count, dtype=torch.long)
    fold[order] = (torch.arange(image_count) + seed) % count
    return fold[image]


def even_sample(labels: np.ndarray, budget: int, seed: int) -> np.ndarray:
    """A mask of at most `budget` rows, thinning the commonest classes first."""
    if len(labels) <= budget:
        return np.ones(len(labels), dtype=bool)
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    counts = np.bincount(labels)
    place_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    mask = np.zeros(len(labels), dtype=bool)
    mask[order[place_in_class.argpartition(budget)[:budget]]] = True
    return mask
