"""Learning, from boxes and their twins in altered images, how much of a low score is the picture's fault."""

from collections.abc import Collection

import torch
from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.views import Source, from_source
from detector_ood.score.relief import Relief, relieved

_FOLDS, _MIN_PAIRS, _MAX_PAIRS = 5, 50, 800
_RIDGE = 0.3  # as a share of the features' mean variance
_LARGEST_LOSS = 4.0


def fit_relief(boxes: Boxes, scores: Tensor, read: Collection[str], gain: float) -> tuple[Relief | None, Tensor]:
    """From held-out scores. Also returns them after a relief that has not seen their image."""
    relief = Relief(from_source(Source.MAP, read))
    if not (gain and relief.view_names) or boxes.twins is None or boxes.pairs is None:
        return None, scores
    original = torch.full((int(boxes.pairs.max()) + 1,), -1)
    original[boxes.pairs[~boxes.twins]] = (~boxes.twins).nonzero()[:, 0]
    twins = (boxes.twins & (original[boxes.pairs] >= 0)).nonzero()[:, 0]
    if len(twins) < _MIN_PAIRS or boxes.one_image_dominates:
        return None, scores
    twins = twins[:: len(twins) // _MAX_PAIRS + 1]
    rows = torch.cat([original[boxes.pairs[twins]], twins])
    lost = (scores[rows[: len(twins)]] - scores[twins]).nan_to_num().clamp(0, _LARGEST_LOSS)
    features, targets = relief.features(boxes[rows].views), gain * torch.cat([torch.zeros_like(lost), lost])
    centre, folds = features.mean(0), boxes.groups % _FOLDS
    features -= centre
    gram = features @ features.T

    def ridge(kept: Tensor) -> tuple[Tensor, Tensor]:
        own, mean = gram[kept][:, kept].double(), targets[kept].mean()
        own += (_RIDGE * own.trace() / features.shape[1] + 1e-6) * torch.eye(len(own))
        direction = torch.linalg.solve(own, (targets[kept] - mean).double()).float() @ features[kept]
        return direction, mean - centre @ direction

    amounts = torch.zeros(len(boxes))
    for fold in folds.unique():
        if (kept := folds[rows] != fold).any():
            direction, bias = ridge(kept)
            for part in (folds == fold).nonzero()[:, 0].split(4096):
                amounts[part] = relief.features(boxes[part].views) @ direction + bias
    direction, bias = ridge(folds[rows] >= 0)
    relief.keep(direction=direction, bias=bias)
    return relief, relieved(scores[:, None], amounts)[:, 0]
