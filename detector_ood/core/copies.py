"""Images that are copies or neighbouring frames of one another. Held out apart, they would vouch for each other."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.core.boxes import Boxes

_LIKENESS = 0.95  # the cosine between centred scenes that nine in ten frames pass with one that is five frames away
_LARGEST_SHARE = 0.25
_STRETCH = 150  # images: five seconds of video
_MIN_WIDTH = 64  # in fewer dimensions, unrelated boxes are alike by chance
_BLOCK = 8192  # images that are compared with each other


def copy_groups(scenes: Tensor, box_counts: Tensor) -> Tensor:
    """For each image, in the data's order, an id that it shares with its copies.

    A long recording that chains into one group is cut into stretches.
    """
    unit = normalize(scenes.float().nan_to_num(0, 0, 0))
    unit = normalize(unit - unit.mean(0), eps=1e-4)
    blocks = zip(range(0, len(unit), _BLOCK), unit.split(_BLOCK), strict=False)
    groups = torch.cat([start + _chains((block @ block.T > _LIKENESS).numpy()) for start, block in blocks])
    too_large = (groups.bincount(box_counts.float()) > _LARGEST_SHARE * box_counts.sum()).nonzero()[:, 0]
    for group in too_large:
        members = (groups == group).nonzero()[:, 0]
        for stretch in members.tensor_split(max(len(members) // _STRETCH, 1)):
            groups[stretch] = int(stretch[0])
    return groups


def with_copies_grouped(boxes: Boxes, others: Boxes) -> tuple[Boxes, Boxes]:
    """Where no scenes were kept, an image is known by how its boxes differ from their classes, in the widest view.

    `others` are more boxes of the same images.
    """
    widest = max(boxes.views.values(), key=lambda view: view.shape[1])
    if widest.shape[1] < _MIN_WIDTH or not len(boxes):
        return boxes, others
    features, counts = normalize(widest), boxes.labels.bincount()
    means = features.new_zeros(len(counts), features.shape[1]).index_add_(0, boxes.labels, features)
    offsets = features - (means / counts.clamp(min=1)[:, None])[boxes.labels]
    ids, first, image = np.unique(boxes.images.numpy(), return_index=True, return_inverse=True)
    place = torch.from_numpy(first.argsort().argsort())  # of each id, in the data's order
    rows = place[image]
    groups = copy_groups(offsets.new_zeros(len(ids), offsets.shape[1]).index_add_(0, rows, offsets), rows.bincount())
    nearest = ids.searchsorted(others.images.numpy()).clip(max=len(ids) - 1)
    theirs = torch.where(torch.from_numpy(ids[nearest]) == others.images, groups[place[nearest]], -1)
    return replace(boxes, photos=groups[rows]), replace(others, photos=theirs)


def _chains(alike: np.ndarray) -> Tensor:
    """Connected components, each under its lowest index."""
    groups = np.arange(len(alike))
    np.fill_diagonal(alike, False)
    waiting = np.asarray(alike.any(1))
    for first in np.flatnonzero(waiting):
        reached = [int(first)] if waiting[first] else []
        while len(reached):
            groups[reached], waiting[reached] = first, False
            reached = np.flatnonzero(alike[reached].any(0) & waiting).tolist()
    return torch.from_numpy(groups)
