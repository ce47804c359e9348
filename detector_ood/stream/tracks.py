"""One steady verdict for each tracked object.

A frame's evidence is `z = -ndtri(p)`, which is standard normal for a familiar box. Frames of a track are far from
independent, so a track is judged by the mean of its `z` and not by their sum: a long track gains no false certainty.
It is flagged while `mean - margin(frames) > threshold`, where the margin falls as the mean settles.
"""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError

NO_ID = -1
MAX_GAP = 90  # frames; three times as long as trackers usually wait for a lost object
_HORIZON = 300  # frames that the mean remembers
_EARLY_MARGIN = 0.8
_CALM = 0.5  # a flagged track is let go only once its mean is this ordinary
_MEAN, _FRAMES, _LAST_SEEN, _FLAGGED, _PEAK = range(5)


class Tracks:
    """Turns any tracker's ids and the boxes' p-values into a verdict for each track. Use one for each camera.

    Args:
        head: The `OODHead` that gives the p-values.
        false_alarm_rate: The share of familiar objects that may *ever* be flagged.
        max_gap: After so many frames without a box, a track is forgotten, and its id may serve another.
        threshold: That of an earlier `calibrate`.
    """

    def __init__(
        self,
        head: Any,
        false_alarm_rate: float = DEFAULT_RATE,
        *,
        max_gap: int = MAX_GAP,
        threshold: float | None = None,
    ) -> None:
        if not hasattr(head, "score"):
            raise OODError(
                f"`Tracks` takes the head, as `fit_ood` or `OODHead.load` gives it, and not a {type(head).__name__}."
            )
        head.score.calibration.check_rate(false_alarm_rate)
        if max_gap < 0 or not math.isfinite(threshold or 0):
            raise OODError(f"`max_gap` counts frames and `threshold` is a number, not {max_gap} and {threshold}.")
        self.false_alarm_rate, self.max_gap = false_alarm_rate, max_gap
        strongest = -NormalDist().inv_cdf(head.score.calibration.lowest_rate)
        usual = -NormalDist().inv_cdf(false_alarm_rate)
        # A head with few boxes has no low p-values, yet a track with its lowest must be flagged in time.
        self.threshold = min(usual, strongest - _margin(10)) if threshold is None else threshold
        self.reset()

    def reset(self) -> None:
        """Forget every track, as at the start of another clip."""
        self._slots: dict[Any, int] = {}
        self._state, self._frame = np.zeros((5, 64)), 0

    def __len__(self) -> int:
        return len(self._slots)

    def update(self, track_ids: Any, p_values: Any) -> Any:
        """Call it once a frame, also for an empty one. Gives one bool a box, as a tensor if `p_values` is one.

        A box whose id is None, NaN or negative is judged alone, and so is every box if `track_ids` is None.
        """
        given = torch.as_tensor(() if p_values is None else p_values).detach().cpu().double().reshape(-1)
        evidence, p = -torch.special.ndtri(given.clamp(1e-9, 0.99)).numpy(), given.numpy()
        if len(ids := _plain_ids(track_ids, len(p))) != len(p):
            raise OODError(f"Give one track id and one p-value for each box, not {len(ids)} and {len(p)}.")
        if len(p) and not 0 <= p.min() <= p.max() <= 1:
            raise OODError(f"P-values lie between 0 and 1, but these go from {p.min()} to {p.max()}.")
        self._frame += 1
        if self._frame % 32 == 0:
            self._forget()
        slots = list(map(self._slots.get, ids))
        if None in slots:
            slots = [self._slot_of(each) if slot is None else slot for each, slot in zip(ids, slots, strict=True)]
        columns = np.array(slots, dtype=np.intp)
        state = self._state[:, columns]
        state *= self._frame - state[_LAST_SEEN] <= self.max_gap + 1
        judged = p < 1
        state[_FRAMES] += judged
        frames = np.maximum(state[_FRAMES], 1)
        state[_MEAN] += judged * (evidence - state[_MEAN]) / np.minimum(frames, _HORIZON)
        excess = state[_MEAN] - _margin(frames)
        state[_PEAK] = np.where(frames > 1, np.maximum(state[_PEAK], excess), excess)
        flagged = (excess > self.threshold) | ((state[_FLAGGED] > 0) & (state[_MEAN] > min(_CALM, self.threshold)))
        state[_FLAGGED], state[_LAST_SEEN] = flagged & (state[_FRAMES] > 0), self._frame
        self._state[:, columns] = state
        verdicts = np.where(columns == 0, p <= self.false_alarm_rate, state[_FLAGGED] > 0)
        return torch.from_numpy(verdicts).to(p_values.device) if torch.is_tensor(p_values) else verdicts

    def _slot_of(self, track: Any) -> int:
        """Slot 0 takes the boxes without an id."""
        if track is None or (isinstance(track, int | float) and not track >= 0):
            return 0
        slot = self._slots.setdefault(track, len(self._slots) + 1)
        if slot == self._state.shape[1]:
            self._state = np.concatenate([self._state, np.zeros_like(self._state)], 1)
        return slot

    def _forget(self) -> None:
        is_alive = (self._frame - self._state[_LAST_SEEN] <= self.max_gap + 1).tolist()
        alive = {track: slot for track, slot in self._slots.items() if is_alive[slot]}
        if len(alive) < len(self._slots):
            state = np.zeros((5, max(2 * len(alive), 64)))
            state[:, 1 : 1 + len(alive)] = self._state[:, list(alive.values())]
            self._slots, self._state = {track: slot for slot, track in enumerate(alive, 1)}, state

    def calibrate(self, clips: Iterable[Iterable[tuple[Any, Any]]]) -> "Tracks":
        """Set `threshold` from clips of familiar objects, each a sequence of what `update` takes."""
        peaks = []
        for clip in clips:
            self.reset()
            ended: dict[Any, tuple[float, float]] = {}
            for track_ids, p_values in clip:
                self.update(track_ids, p_values)
                for track, slot in self._slots.items():
                    _, frames, seen, _, peak = self._state[:, slot]
                    if seen == self._frame and frames:
                        if frames < ended.get(track, (0, 0))[0]:  # its id has served another
                            peaks.append(ended[track][1])
                        ended[track] = frames, peak
            peaks += [peak for _, peak in ended.values()]
        self.reset()
        if (allowed := math.floor(self.false_alarm_rate * (len(peaks) + 1))) < 1:
            raise OODError(
                f"A rate of {self.false_alarm_rate:g} needs {math.ceil(1 / self.false_alarm_rate) - 1:,} tracks, but "
                f"these clips have {len(peaks):,}. Add clips of familiar objects."
            )
        self.threshold = float(sorted(peaks)[-allowed])
        return self


def _plain_ids(track_ids: Any, count: int) -> list[Any]:
    """As Python's own values: a tensor would never equal the one of the frame before."""
    if track_ids is None:
        return [NO_ID] * count
    if hasattr(track_ids, "reshape"):
        return track_ids.reshape(-1).tolist()
    return [each.item() if hasattr(each, "item") else each for each in track_ids]


def _margin(frames: Any) -> Any:
    """Beyond the horizon it rises again, slowly, since the mean then gets ever new chances."""
    return _EARLY_MARGIN / np.minimum(frames, _HORIZON) ** 0.5 + 0.1 * np.log(np.maximum(frames / _HORIZON, 1))
