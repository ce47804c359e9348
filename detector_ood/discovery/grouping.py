"""Vectors of flagged boxes into objects, and objects into groups. Everything is seeded."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.records.matching import overlaps

_WINDOW = 64  # earlier boxes that one is compared with
_SAME_OBJECT, _SIMILAR = 0.95, 0.7  # cosines
_SAME_PLACE, _NEAR_FRAMES = 0.6, 3  # an IoU; images
MAX_LINKED = 2000
_NEIGHBOURS = 10


def repeats(vectors: Tensor, boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """For each box, in the order of their images, the first that shows the same object: in its image or a near one."""
    first = np.arange(len(vectors))
    for start in range(0, len(vectors), _WINDOW):
        own, near = slice(start, start + _WINDOW), slice(max(start - _WINDOW, 0), start + _WINDOW)
        cosines, in_place = (vectors[own] @ vectors[near].T).numpy(), overlaps(boxes[own], boxes[near]) > _SAME_PLACE
        apart = abs(image[own, None] - image[near])
        moved_little = in_place & (apart <= _NEAR_FRAMES) & (cosines > _SIMILAR)
        same = np.where(apart == 0, in_place, moved_little | (cosines > _SAME_OBJECT))
        first[own] = np.where(same.any(1), np.minimum(near.start + same.argmax(1), first[own]), first[own])
    while (first != first[first]).any():
        first = first[first]
    return first


def linked(vectors: Tensor, likeness: float) -> np.ndarray:
    """Average linkage of unit vectors: groups are joined while their members' mean cosine is above `likeness`."""
    cosines, sizes, group = (vectors @ vectors.T).numpy(), np.ones(len(vectors)), np.arange(len(vectors))
    np.fill_diagonal(cosines, -np.inf)
    chain: list[int] = []
    waiting = set(range(len(vectors)))
    while waiting:  # by chains of nearest neighbours, which takes quadratic time
        chain = chain or [min(waiting)]
        last, best = chain[-1], int(cosines[chain[-1]].argmax())
        if cosines[last, best] < likeness:
            waiting.remove(chain.pop())
        elif len(chain) == 1 or cosines[last, chain[-2]] < cosines[last, best]:
            chain.append(best)
        else:
            kept, chain = chain[-2], chain[:-2]
            joined = (sizes[kept] * cosines[kept] + sizes[last] * cosines[last]) / (sizes[kept] + sizes[last])
            cosines[kept], cosines[:, kept], cosines[last], cosines[:, last] = joined, joined, -np.inf, -np.inf
            sizes[kept] += sizes[last]
            group[group == last] = kept
            waiting.remove(last)
    return np.unique(group, return_inverse=True)[1]


def nearest(vectors: Tensor, others: Tensor) -> np.ndarray:
    return torch.cat([(block @ others.T).argmax(1) for block in vectors.split(4096)]).numpy()


def flagged_around(vectors: Tensor, others: Tensor, flagged: Tensor) -> np.ndarray:
    """The share of each vector's neighbours that is flagged. False alarms lie among boxes that pass."""
    count = min(_NEIGHBOURS, len(others))
    return torch.cat(
        [flagged[(block @ others.T).topk(count).indices].float().mean(1) for block in vectors.split(1024)]
    ).numpy()


class Projection:
    """Views as short unit vectors, along the directions in which a sample of all boxes differs most."""

    def __init__(self, sample: Tensor, rank: int = 64) -> None:
        self.centre = sample.mean(0)
        self.scale = (sample.var(0, correction=0) + sample.var(0, correction=0).mean() + 1e-12).rsqrt()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            _, spreads, axes = torch.pca_lowrank((sample - self.centre) * self.scale, min(rank, *sample.shape), niter=3)
        self.axes = axes / (spreads + spreads.mean() + 1e-9).sqrt()

    def __call__(self, features: Tensor) -> Tensor:
        return normalize(((features - self.centre) * self.scale) @ self.axes)
