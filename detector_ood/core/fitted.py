"""Modules whose tensors get their shapes from fitting."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """Construct it, then either `fit` it or `load_state_dict`, which takes the shapes that it finds."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_prepare)

    def keep(self, **tensors: Tensor) -> None:
        """Store the result of fitting, and prepare for calls."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())
        self.prepare()

    def prepare(self) -> None:
        """Derive whatever makes `forward` quick from what is stored, and `cache` it."""

    def cache(self, **tensors: Tensor) -> None:
        """Hold tensors that move with the module but stay out of its checkpoint."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key, tensor in state_dict.items():
            if key.startswith(prefix) and "." not in (name := key.removeprefix(prefix)):
                self.register_buffer(name, torch.empty_like(tensor))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _prepare(module: Fitted, incompatible_keys: object) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        module.prepare()
