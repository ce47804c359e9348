"""Whether a stream still resembles the images that a head was fitted on."""

import logging
import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector_ood.core.conditions import NAMES, Usual, conditions_of
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.detections import Detections
from detector_ood.core.scores import Scores

log = logging.getLogger(__name__)

_EVERY_NTH_FRAME, _WINDOW = 2, 20  # so a change has filled the window after 40 frames
_LEAST_DEVIATION = dict(zip(NAMES[2:], (0.15, 0.03, 0.06, 0.05, 0.05), strict=True))  # for a fit from one still camera
_SLACK = 0.5  # deviations that a stream of ever new scenes may be off by
_BEYOND = {"sharpness": 0.6}  # deviations past the fit's range for a single scene, where that is not 1.5
_OTHER_SCENE, _EVIDENCE = 1.5, 0.6  # a distance in deviations; the power of their number by which scenes count
_CUT, _FARTHEST = 2.0, 3.0  # with several scenes, one odd image of the fit no longer widens the range
_SIZE_SLACK = math.log(1.2)
_CONFIDENT, _MIN_OBJECTS, _MOST_FLAGGED = 0.5, 20, 0.5
_CALIBRATE = "If it is here to stay, calibrate the head on these images."
_KINDS = {
    "input size": "Run the detector at the size that it was fitted at, or calibrate the head at this one.",
    "colour": f"Check that red and blue are not swapped (OpenCV gives BGR), and the white balance. {_CALIBRATE}",
    "sharpness": f"Check the focus, the lens and the resolution. {_CALIBRATE}",
    "brightness": f"Check the light and the exposure. {_CALIBRATE}",
    "share flagged": "Look at the boxes with `discover`. If they are familiar, calibrate the head on these images.",
}
_KIND_OF = {"brightness": "brightness", "sharpness": "sharpness"} | dict.fromkeys(NAMES[4:], "colour")


class Monitor:
    """Watches the last 40 frames. A still camera shows one scene, so it may lie anywhere that a fitted image did."""

    def __init__(self, head: Any) -> None:
        self._head, self._lock = head, threading.Lock()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self._head,)

    def reset(self) -> None:
        """Start afresh, and log the next drift again."""
        with self._lock:
            self._window: deque[np.ndarray] = deque(maxlen=_WINDOW)
            self._calls, self._frames, self._added, self._has_logged = 0, 0, 0, False

    def observe(self, batch: Sequence[Detections], scores: Sequence[Scores]) -> None:
        with self._lock:
            call, self._calls, self._frames = self._calls, self._calls + 1, self._frames + len(batch)
        for turn, (found, own) in enumerate(zip(batch, scores, strict=True), call):
            if turn % _EVERY_NTH_FRAME == 0:  # so each place in a batch has its turn
                p_values = own.p_value[found.scores >= _CONFIDENT].cpu().numpy()
                self.add(np.append(conditions_of(found), [len(p_values), np.count_nonzero(p_values <= DEFAULT_RATE)]))

    def add(self, sample: np.ndarray) -> None:
        """One frame's conditions, its confident boxes, and how many of those are flagged."""
        with self._lock:
            self._window.append(sample)
            self._added += 1
            is_due = not self._has_logged and self._added % 4 == 0
        if is_due and self.drifted:
            with self._lock:
                is_first, self._has_logged = not self._has_logged, True
            if is_first:
                log.warning("%s", self)

    @property
    def drifted(self) -> bool:
        return bool(self.moved)

    @property
    def moved(self) -> list[str]:
        """Of input size, colour, sharpness, brightness and share flagged."""
        figures = self.figures
        return [kind for kind in _KINDS if abs(figures[kind.replace(" ", "_") + "_drift"]) > 1]

    @property
    def figures(self) -> dict[str, float]:
        """Plain numbers. Each `..._drift` is a share of what is allowed: 0 is as fitted, beyond 1 or -1 is drift."""
        with self._lock:
            window, frames = np.array(self._window).reshape(-1, len(NAMES) + 2), self._frames
        usual: dict[str, Usual] = self._head.info.conditions
        columns, (boxes, flagged) = dict(zip(NAMES, window.T, strict=False)), window[:, -2:].T
        share = float(flagged.sum() / max(boxes.sum(), 1))
        drifts = dict.fromkeys(_KINDS, 0.0)
        if len(window) == _WINDOW:
            deviations = {
                name: max(usual[name].deviation, least) for name, least in _LEAST_DEVIATION.items() if name in usual
            }
            standard = {name: (columns[name] - usual[name].mean) / each for name, each in deviations.items()}
            scenes = _scene_count(np.array(list(standard.values())).reshape(-1, _WINDOW).T)
            for name, values in standard.items():
                if len(values := np.sort(values[np.isfinite(values)])) > _WINDOW / 2:
                    middle = float(values[3:-3].mean())
                    extreme = abs((usual[name].highest if middle > 0 else usual[name].lowest) - usual[name].mean)
                    allowed = (
                        _SLACK
                        + (
                            np.clip(extreme / deviations[name], 2, _FARTHEST if scenes > 2 else None)
                            + _BEYOND.get(name, 1.5)
                            - _SLACK
                        )
                        / scenes**_EVIDENCE
                    )
                    drifts[_KIND_OF[name]] = max(drifts[_KIND_OF[name]], float(middle / allowed), key=abs)
            if "long_side" in usual:  # another aspect moves one side only
                sides = [_beyond(float(np.median(columns[name])), usual[name]) / _SIZE_SLACK for name in NAMES[:2]]
                drifts["input size"] = min(sides, key=abs) if sides[0] * sides[1] > 0 else 0.0
                drifts["sharpness"] *= abs(drifts["input size"]) <= 1  # it follows from the size
            drifts["share flagged"] = share / _MOST_FLAGGED if boxes.mean() * scenes >= _MIN_OBJECTS else 0.0
        named = {kind.replace(" ", "_") + "_drift": value for kind, value in drifts.items()}
        return {"frames": frames, "share_flagged": share, **named}

    def __repr__(self) -> str:
        figures, moved = self.figures, self.moved
        if len(self._window) < _WINDOW:
            return f"Too early to tell, after {self._frames} of {_WINDOW * _EVERY_NTH_FRAME} frames."
        if not moved:
            blind = "" if self._head.info.conditions else " Calibrate this head, and the pictures are watched too."
            return (
                "No drift in {frames:,} frames; {share_flagged:.0%} of recent boxes are flagged.".format(**figures)
                + blind
            )
        lines = []
        for kind in moved:
            way = (
                "changed"
                if kind == "colour"
                else "risen"
                if figures[kind.replace(" ", "_") + "_drift"] > 0
                else "fallen"
            )
            lines.append(f"- The {kind} has {way}. {_KINDS[kind]}")
        return "\n".join(["The stream no longer resembles the fit, so the false-alarm rate may not hold.", *lines])


def _beyond(value: float, usual: Usual) -> float:
    """How far a side lies outside the bulk of the fit's. A few panoramas among those do not widen it."""
    low, high = (
        max(usual.lowest, usual.mean - 2 * usual.deviation),
        min(usual.highest, usual.mean + 2 * usual.deviation),
    )
    return value - min(max(value, low), high)


def _scene_count(standard: np.ndarray) -> int:
    """How many of the (frames, conditions) follow a cut and are unlike all before. One long shot is one scene."""
    distances = np.sqrt(np.square(np.nan_to_num(standard[:, None] - standard)).sum(2))
    is_new = ~np.tril(distances < _OTHER_SCENE, -1).any(1)[1:]
    return 1 + int((is_new & (distances.diagonal(1) > _CUT)).sum())
