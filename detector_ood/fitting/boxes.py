"""The boxes that a fit works on, and ways to divide them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Boxes:
    views: Mapping[str, Tensor]
    labels: Tensor
    images: Tensor  # any id that the boxes of one image share

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Boxes":
        return Boxes({name: view[rows] for name, view in self.views.items()}, self.labels[rows], self.images[rows])


def folds_by_image(boxes: Boxes, count: int, seed: int) -> Tensor:
    """A fold for each box. An image's boxes stay together, and folds are about equal in each class."""
    _, image = boxes.images.unique(return_inverse=True)
    image_count = int(image.max()) + 1
    if image_count < count:  # too few to hold any out whole
        image, image_count = torch.arange(len(boxes)), len(boxes)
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
