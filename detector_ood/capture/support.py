"""The view `support`: how much the candidates around a box agree with it."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

FAINTEST = 0.01
_MIN_IOU = 0.5


@torch.no_grad()
def support(boxes: Tensor, labels: Tensor, candidates: Tensor, confidences: Tensor) -> Tensor:
    """(N, 1): the log of the summed confidence in each box's class, over the candidates that overlap it.

    Args:
        boxes: (N, 4) xyxy, the kept ones.
        candidates: (M, 4) xyxy in the same frame, before any threshold or NMS.
        confidences: (classes, M)
    """
    if not len(boxes):
        return torch.zeros(0, 1, device=boxes.device)
    heard = (confidences[labels.unique()].amax(0) > FAINTEST).nonzero()[:, 0]
    votes = confidences.index_select(1, heard).index_select(0, labels).float()
    counts = (box_iou(boxes.float(), candidates.index_select(0, heard).float()) > _MIN_IOU) & (votes > FAINTEST)
    return (votes * counts).sum(1, keepdim=True).clamp(min=FAINTEST).log()
