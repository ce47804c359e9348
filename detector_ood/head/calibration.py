"""Conformal p-values: the share of held-out familiar boxes that score as low or lower."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MIN_CLASS_BOXES = 100  # below this, a class's own 5 % point is noisier than the pooled one is biased
_MAX_KNOTS = 1024
_EXACT_KNOTS = 256


@dataclass(frozen=True)
class Calibration:
    """One step function from score to p-value for each group of classes. Group 0 is all boxes."""

    groups: Tensor  # (L + 1,) each label's group; the last entry serves every label past the end
    knots: Tensor  # (G, S, S) rising scores, padded with infinity
    p_values: Tensor  # (G, S * S + 1) the p-value once that many knots are at or below the score
    boxes: Tensor  # (L + 1,) held-out boxes of each label
    rates: Tensor  # (L + 1,) the share of them that the default rate flags

    @classmethod
    def fit(cls, scores: Tensor, labels: Tensor, label_count: int, rate: float) -> "Calibration":
        """A class with boxes enough is a group. The rarer ones form one together."""
        labels = labels.clamp(max=label_count)
        counts = labels.bincount(minlength=label_count + 1)
        common = counts >= MIN_CLASS_BOXES
        members = [labels >= 0, *(labels == label for label in common.nonzero()[:, 0])]
        groups = common.cumsum(0) * common
        if common.any() and counts[~common].sum() >= MIN_CLASS_BOXES:
            groups[~common] = len(members)
            members.append(~common[labels])
        tables = [_table(scores[rows].numpy(), scores.numpy()) for rows in members]

        side = math.isqrt(max(len(knots) for knots, _ in tables)) + 1
        knots, p_values = torch.full((len(tables), side**2), math.inf), torch.ones(len(tables), side**2 + 1)
        for group, (own_knots, own_p_values) in enumerate(tables):
            knots[group, : len(own_knots)] = torch.from_numpy(own_knots)
            p_values[group, : len(own_p_values)] = torch.from_numpy(own_p_values)
        calibration = cls(groups, knots.view(-1, side, side), p_values, counts, torch.zeros(label_count + 1))
        flagged = (calibration(scores, labels) <= rate).float()
        calibration.rates.copy_(labels.bincount(flagged, label_count + 1) / counts.clamp(min=1))
        return calibration

    @property
    def lowest_rate(self) -> float:
        """The lowest p-value, and so the lowest false-alarm rate that flags anything."""
        return self.p_values[0, 0].item()

    def __call__(self, scores: Tensor, labels: Tensor) -> Tensor:
        # A search in two steps of S comparisons, since ONNX has no `searchsorted`.
        side, column = self.knots.shape[1], scores.unsqueeze(1)
        group = torch.index_select(self.groups, 0, labels)
        block = (column >= torch.index_select(self.knots[:, 1:, 0], 0, group)).float().sum(1)
        row = group.float() * side + block
        inside = (column >= torch.index_select(self.knots.view(-1, side), 0, row.long())).float().sum(1)
        return torch.index_select(self.p_values.view(-1), 0, (row * side + inside + group.float()).long())


def _table(own: np.ndarray, pooled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots, and the p-value below the first knot and from each one on. Thinning only ever rounds a p-value up."""
    own = np.sort(own)
    # Below a class's lowest box the pooled boxes go on resolving p, so a low rate stays within every class's reach.
    tail = np.sort(pooled[pooled < own[0]])
    tail_p = np.minimum(np.arange(1, len(tail) + 2) / (len(pooled) + 1), 1 / (len(own) + 1))
    knots = np.concatenate([tail, own])
    p_values = np.concatenate([tail_p, np.arange(2, len(own) + 2) / (len(own) + 1)])
    if len(knots) >= _MAX_KNOTS:
        spread = np.geomspace(_EXACT_KNOTS, len(knots) - 1, _MAX_KNOTS - _EXACT_KNOTS - 1)
        kept = np.unique(np.concatenate([np.arange(_EXACT_KNOTS), spread.round().astype(int)]))
        knots, p_values = knots[kept], p_values[[*kept, -1]]
    return knots, p_values
