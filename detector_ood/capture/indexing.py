"""Torch 2.1 tells a function mode of `x[i]` only if x is of a subclass. There, traced tensors get one for a while."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Probe(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        return None


def _modes_see_indexing() -> bool:
    tensor = torch.zeros(1)
    with _Probe():
        return tensor[0] is None


MODES_SEE_INDEXING = _modes_see_indexing()


class _Visible(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)


class VisibleIndexing:
    """Holds the tensors that descend from marked ones. They are of the subclass between `show` and `hide`."""

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[Tensor]] = []
        self._shown = False

    def add(self, result: Any) -> None:
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if type(tensor) is Tensor:
                self._tensors.append(weakref.ref(tensor))
                if self._shown:
                    tensor.__class__ = _Visible

    def follow(self, args: Any, result: Any) -> None:
        operands = args[0] if args and isinstance(args[0], tuple | list) else args
        if any(type(each) is _Visible for each in operands):
            self.add(args[0] if result is None else result)  # an assignment has no result

    def show(self, shown: bool = True) -> None:
        self._shown = shown
        for reference in self._tensors:
            if (tensor := reference()) is not None:
                tensor.__class__ = _Visible if shown else Tensor

    def hide(self) -> None:
        self.show(False)
