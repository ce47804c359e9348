"""The view `support`: how much the candidates around a box agree with it."""

from torch import Tensor

FAINTEST = 0.01


def support(
    boxes: Tensor, labels: Tensor, candidates: Tensor, confidences: Tensor, own: Tensor | None = None
) -> Tensor:
    """(N, 1): the log of the summed confidence in each box's class, over the candidates that overlap it by half (IoU).

    Args:
        boxes: (N, 4) xyxy, the kept ones.
        candidates: (4, M) centres and sides in the same frame, before any threshold or NMS.
        confidences: (classes, M)
        own: (N, M) which candidates are of the box's own image, if they are of several.
    """
    votes = confidences.detach().index_select(0, labels).float()
    votes = votes * (votes > FAINTEST)
    votes = votes if own is None else votes * own
    heard = votes.sum(0).nonzero()[:, 0]
    centres, sides = candidates.detach().index_select(1, heard).float()[:, None].split(2)
    low, high = boxes.detach().float().T[:, :, None].split(2)
    shared = (high.minimum(centres + sides / 2) - low.maximum(centres - sides / 2)).relu()
    sizes = high - low
    overlaps = 3 * shared[0] * shared[1] > sizes[0] * sizes[1] + sides[0] * sides[1]
    return (votes.index_select(1, heard) * overlaps).sum(1, keepdim=True).clamp(min=FAINTEST).log()
