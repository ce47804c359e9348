"""What identifies a detector's weights, whatever their names, order, device and precision."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_SAMPLES = 6
_FLOAT16_MAX = 65504.0
_TOLERANCE = 0.02  # bfloat16 rounds to 0.4 %, and fusing layers compounds that


@torch.no_grad()
def fingerprint(weights: Iterable[Tensor]) -> np.ndarray:
    """One row a tensor: its size, its root mean square, and a few evenly spaced values."""
    rows = []
    for tensor in weights:
        if tensor.is_floating_point() and (size := tensor.numel()):
            values = tensor.flatten().float().nan_to_num().clamp(-_FLOAT16_MAX, _FLOAT16_MAX)
            samples = values[[(size - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)]]
            rows.append([size, values.square().mean().sqrt().item(), *samples.tolist()])
    return np.array(rows, dtype=np.float32).reshape(-1, 2 + _SAMPLES)


def difference(before: ArrayLike, now: ArrayLike) -> str | None:
    """How the weights behind the second fingerprint differ from those behind the first, or None if they do not."""
    stored, current = np.asarray(before, np.float32), np.asarray(now, np.float32)
    same_size = stored[:, None, 0] == current[None, :, 0]
    if absent := int((~same_size.any(1)).sum()):
        return f"it has another architecture ({absent} of {len(stored)} weight tensors have no counterpart)"
    allowed = _TOLERANCE * (abs(stored[:, 1:]) + stored[:, 1:2] / 10) + 1e-6
    close = (abs(stored[:, None, 1:] - current[None, :, 1:]) <= allowed[:, None]).all(2)
    if changed := int((~(same_size & close).any(1)).sum()):
        return f"it has other weights ({changed} of {len(stored)} tensors differ)"
    return None
