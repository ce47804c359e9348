"""Conformal p-values: the share of held-out familiar boxes that score as low or lower."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError
from detector_ood.core.fitted import Fitted

MIN_CLASS_BOXES = 100  # below this, a class's own 5 % point is noisier than the pooled one is biased
MIN_BOXES = math.ceil(1 / DEFAULT_RATE) - 1
_HIGHEST_P = 1 - 1e-6  # a p-value of 1 marks a box that was not judged
_MAX_KNOTS = 1024
_EXACT_KNOTS = 256


class Outsiders(NamedTuple):
    """Labels that are judged by other terms, and so have a group of their own."""

    labels: Tensor  # (L + 1,) a mask
    scores: Tensor  # of familiar boxes of any class, by those terms
    caution: float  # a factor on their low p-values


class Calibration(Fitted):
    """One step function from score to p-value for each group of classes. Group 0 is all boxes."""

    groups: Tensor  # (L + 1,) each label's group; the last entry serves every label past the end
    knots: Tensor  # (G, S, S) rising scores, padded with infinity
    p_values: Tensor  # (G, S * S + 1) the p-value once that many knots are at or below the score
    boxes: Tensor  # (L + 1,) held-out boxes of each label
    rates: Tensor  # (L + 1,) the share of them that the default rate flags
    flat_p_values: Tensor
    block_starts: Tensor

    def prepare(self) -> None:
        self.cache(flat_p_values=self.p_values.flatten().clamp(max=_HIGHEST_P), block_starts=self.knots[:, 1:, 0])
        self.lowest_rate = self.p_values[0, 0].item()  # the lowest p-value, and so the lowest rate that flags anything

    def fit(
        self, scores: Tensor, labels: Tensor, label_count: int, outsiders: Outsiders | None = None
    ) -> "Calibration":
        """A class with boxes enough is a group. The rarer ones form one together."""
        if len(scores) < MIN_BOXES:
            raise OODError(
                f"Too few boxes: {len(scores)} are left to calibrate on, and a false-alarm rate of {DEFAULT_RATE} "
                f"needs {MIN_BOXES}. Add images of familiar objects."
            )
        labels = labels.clamp(max=label_count)
        counts = labels.bincount(minlength=label_count + 1)
        apart = outsiders.labels if outsiders else torch.zeros(label_count + 1, dtype=torch.bool)
        pooled = ~apart[labels] if (~apart[labels]).sum() >= MIN_BOXES else labels >= 0
        common = (counts >= MIN_CLASS_BOXES) & ~apart
        members = [pooled, *(labels == label for label in common.nonzero()[:, 0])]
        groups = common.cumsum(0) * common
        if common.any() and counts[~common & ~apart].sum() >= MIN_CLASS_BOXES:
            groups[~common] = len(members)
            members.append(pooled & ~common[labels])
        tables = [_table(scores[rows].numpy(), scores[pooled].numpy()) for rows in members]
        if outsiders:
            groups[apart] = len(tables)
            own_knots, own_p_values = _table(outsiders.scores.numpy(), outsiders.scores.numpy())
            own_p_values = 1 - (1 - own_p_values) ** outsiders.caution
            own_p_values[0] = tables[0][1][0]  # the lowest rate stays within reach
            tables.append((own_knots, own_p_values))

        side = math.isqrt(max(len(knots) for knots, _ in tables)) + 1
        knots, p_values = torch.full((len(tables), side**2), math.inf), torch.ones(len(tables), side**2 + 1)
        for group, (own_knots, own_p_values) in enumerate(tables):
            knots[group, : len(own_knots)] = torch.from_numpy(own_knots)
            p_values[group, : len(own_p_values)] = torch.from_numpy(own_p_values)
        self.keep(groups=groups, knots=knots.view(-1, side, side), p_values=p_values, boxes=counts)
        flagged = (self(scores, labels) <= DEFAULT_RATE).float()
        self.keep(rates=labels.bincount(flagged, label_count + 1).float() / counts.clamp(min=1))
        return self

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
        block = group * side + (column >= self.block_starts.index_select(0, group)).sum(1)
        passed = (column >= self.knots.flatten(0, 1).index_select(0, block)).sum(1)
        return self.flat_p_values.index_select(0, block * side + passed + group)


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
