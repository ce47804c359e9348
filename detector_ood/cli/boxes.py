"""Scored detections, as `predict` shows and writes them."""

import torch

from detector_ood.api.scorer import HeadScorer
from detector_ood.core.detections import Detections
from detector_ood.core.scores import Scores
from detector_ood.reports.pictures import Box


def boxes_of(found: Detections, scores: Scores, scorer: HeadScorer, size: tuple[int, int]) -> list[Box]:
    names = scorer.head.info.class_names if scorer.head.info.detector else scorer.adapter.class_names or ()
    corners = found.boxes.float().nan_to_num().clamp(min=0).cpu().minimum(torch.tensor(size * 2))
    shares = {view: share.tolist() for view, share in scores.shares().items()}
    columns = corners, found.labels, found.scores, scores.log_likelihood, scores.p_value, scores.is_ood
    return [
        Box(
            [round(value, 1) for value in box],
            names[label] if label < len(names) else str(label),
            confidence,
            log_likelihood,
            p_value,
            is_ood,
            {view: round(share[row], 3) for view, share in shares.items()},
            None if scores.looks_like is None else str(scores.looks_like[row]) or None,
        )
        for row, (box, label, confidence, log_likelihood, p_value, is_ood) in enumerate(
            zip(*(each.tolist() for each in columns), strict=True)
        )
    ]
