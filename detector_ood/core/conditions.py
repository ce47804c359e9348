"""What a camera and its pipeline do to every picture, whatever is in it."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from detector_ood.core.detections import Detections

NAMES = ("short_side", "long_side", "brightness", "sharpness", "warmth", "tint", "saturation")
_ROWS, _FAR = 20, 6
_MIN_IMAGES = 5


def conditions_of(found: Detections) -> np.ndarray:
    """(7,) from a few rows of the picture; NaN for what it does not show. The first three are logarithms."""
    values = np.full(len(NAMES), np.nan, np.float32)
    values[:2] = np.log(sorted(found.input_size))
    if (rows := found.picture_rows(_ROWS)) is None:
        return values
    rows = rows[:, :, :: max(round(rows.shape[2] / found.input_size[1]), 1)]  # at about the network's resolution
    grey = rows.mean(0)
    shown = grey != grey[-1, -1]  # padding has one colour, and reaches this corner
    if (count := np.count_nonzero(shown)) < shown.size / 20:
        values[2] = math.log(0.01) if grey[-1, -1] < 0.02 else np.nan  # a covered lens, or nothing to see
        return values
    values[2] = math.log(max(float((grey * shown).sum()) / count, 0) + 0.01)
    near, far = (np.abs(grey[:, step:] - grey[:, :-step]).mean() if grey.shape[1] > step else 0 for step in (1, _FAR))
    if far > 0.004:
        values[3] = near / far
    if len(rows) >= 3:
        red, green, blue = rows[:3, :, ::4] / (grey[:, ::4].clip(0) + 0.1)
        warmth, greenness, share = red - blue, 2 * green - red - blue, count / shown.size
        strength = np.abs(warmth).mean() + np.abs(greenness).mean()
        # Leaves are warm and green, and water is neither; with red and blue swapped, that turns round.
        values[4:] = (
            warmth.mean() / share,
            (warmth * greenness).mean() / (strength**2 + 0.01),
            math.sqrt(strength / share),
        )
    return values


class Usual(Struct, frozen=True, array_like=True):
    """Of one condition, over the images that a head was fitted or calibrated on."""

    mean: float
    deviation: float
    lowest: float
    highest: float


def usual_conditions(images: np.ndarray | None) -> dict[str, Usual]:
    columns: Sequence[np.ndarray] = () if images is None else [each[np.isfinite(each)] for each in images.T]
    return {
        name: Usual(float(each.mean()), float(each.std()), *np.quantile(each, [0.005, 0.995]).tolist())
        for name, each in zip(NAMES, columns, strict=False)
        if len(each) >= _MIN_IMAGES
    }
