"""Conformal p-values: the share of held-out familiar boxes that score as low or lower."""

import math

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError
from detector_ood.core.fitted import Fitted

MIN_CLASS_BOXES = 100  # below this, a class's own 5 % point is noisier than the pooled one is biased
MIN_BOXES = math.ceil(1 / DEFAULT_RATE) - 1
_MAX_KNOTS = 1024
_EXACT_KNOTS = 256


class Calibration(Fitted):
    """One step function from score to p-value for each group of classes. Group 0 is all boxes."""

    groups: Tensor  # (L + 1,) each label's group; the last entry serves every label past the end
    knots: Tensor  # (G, S, S) rising scores, padded with infinity
    p_values: Tensor  # (G, S * S + 1) the p-value once that many knots are at or below the score
    boxes: Tensor  # (L + 1,) held-out boxes of each label
    rates: Tensor  # (L + 1,) the share of them that the default rate flags

    def fit(self, scores: Tensor, labels: Tensor, label_count: int) -> "Calibration":
        """A class with boxes enough is a group. The rarer ones form one together."""
        if len(scores) < MIN_BOXES:
            raise OODError(
                f"Too few boxes: {len(scores)} are left to calibrate on, and a false-alarm rate of {DEFAULT_RATE} "
                f"needs {MIN_BOXES}. Add images of familiar objects."
            )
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
        self.keep(groups=groups, knots=knots.view(-1, side, side), p_values=p_values, boxes=counts)
        flagged = (self(scores, labels) <= DEFAULT_RATE).float()
        self.keep(rates=labels.bincount(flagged, label_count + 1).float() / counts.clamp(min=1))
        return self

    @property
    def lowest_rate(self) -> float:
        """The lowest p-value, and so the lowest false-alarm rate that flags anything."""
        return self.p_values[0, 0].item()

    def check_rate(self, rate: float) -> None:
        if not 0 < rate < 1:
            raise OODError(f"The false-alarm rate is a share between 0 and 1, such as 0.05, not {rate}.")
        if rate * (1 + 1e-7) < self.lowest_rate:
            raise OODError(
                f"A false-alarm rate of {rate:g} needs {math.ceil(1 / rate) - 1:,} held-out boxes, but this head has "
                f"{int(self.boxes.sum()):,}. Fit or calibrate on more images, or ask for at least "
                f"{self.lowest_rate:.3g}."
            )

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        # A search in two steps of S comparisons, since ONNX has no `searchsorted`.
        side, column = self.knots.shape[1], scores[:, None]
        group = self.groups.index_select(0, labels)
        block = group * side + (column >= self.knots[:, 1:, 0].index_select(0, group)).sum(1)
        passed = (column >= self.knots.flatten(0, 1).index_select(0, block)).sum(1)
        return self.p_values.flatten().index_select(0, block * side + passed + group)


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
