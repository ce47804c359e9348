"""The view `support`: how much the candidates around a box agree with it."""

from torch import Tensor

FAINTEST = 0.01


def support(boxes: Tensor, labels: Tensor, candidates: Tensor, confidences: Tensor) -> Tensor:
    """(N, 1): the log of the summed confidence in each box's class, over the candidates that overlap it by half (IoU).

    Args:
        boxes: (N, 4) xyxy, the kept ones.
        candidates: (4, M) centres and sides in the same frame, before any threshold or NMS.
        confidences: (classes, M)
    """
    votes = confidences.detach().index_select(0, labels)
    box, heard = (votes > FAINTEST).nonzero().unbind(1)
    low, high = boxes.detach().float().T.index_select(1, box).chunk(2)
    centres, sides = candidates.detach().index_select(1, heard).float().chunk(2)
    shared = (high.minimum(centres + sides / 2) - low.maximum(centres - sides / 2)).clamp(min=0)
    sizes = high - low
    overlaps = 3 * shared[0] * shared[1] > sizes[0] * sizes[1] + sides[0] * sides[1]
    totals = low.new_zeros(len(boxes)).index_add_(0, box, votes[box, heard].float() * overlaps)
    return totals.clamp(min=FAINTEST).log()[:, None]
