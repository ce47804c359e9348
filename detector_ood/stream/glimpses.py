"""A second network need not see every frame of a track."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detector_ood.stream.tracks import MAX_GAP

_FIRST_WAIT, _LONGEST_WAIT = 3, 60  # frames between two looks, doubling


class _Glimpse(NamedTuple):
    view: Tensor
    due: int  # the frame from which the track is looked at again
    wait: int


class Glimpses:
    """Each track's latest vector, for one camera."""

    def __init__(self) -> None:
        self._seen: dict[int, _Glimpse] = {}
        self._frame = 0
        self._ids: Sequence[int] = ()

    def of_frame(self, track_ids: Sequence[int]) -> "Glimpses":
        self._frame, self._ids = self._frame + 1, track_ids
        self._seen = {track: each for track, each in self._seen.items() if self._frame - each.due < MAX_GAP}
        return self

    def view(self, judged: Tensor, wanted: Tensor, look: Callable[[Tensor], Tensor]) -> Tensor:
        """For the frame's `judged` boxes, of which `wanted` need it. `look` runs the network on a mask of them."""
        ids = [track for track, is_judged in zip(self._ids, judged.tolist(), strict=True) if is_judged]
        is_due = [track not in self._seen or self._seen[track].due <= self._frame for track in ids]
        values = look(wanted & torch.tensor(is_due, dtype=torch.bool))
        for row in wanted.nonzero()[:, 0].tolist():
            earlier = self._seen.get(ids[row])
            if earlier and not is_due[row]:
                values[row] = earlier.view
            elif ids[row] >= 0:
                wait = min(2 * earlier.wait, _LONGEST_WAIT) if earlier else _FIRST_WAIT
                self._seen[ids[row]] = _Glimpse(values[row].clone(), self._frame + wait, wait)
        return values
