"""Scores are computed in float32, whatever the caller's autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch


def full_precision(device_type: str = "cpu") -> AbstractContextManager[object]:
    """Entering and leaving autocast costs as much as several operations, so it is done only where one is on."""
    return torch.autocast(device_type, enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext()
