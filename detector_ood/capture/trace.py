"""Which logit became which kept score, found by watching the detector's own post-processing.

Each tensor that descends from a marked one gets a *lookup*: a function from flat positions in that tensor to the ids
of the marked elements they came from. Lookups are only composed while the detector runs, and evaluated afterwards for
the few kept boxes. No value is compared or changed, so ties and low precision cannot mislead it. An operation without
a rule ends the trail, also in every tensor whose memory it writes to. That gives a refusal and never a guess.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from detector_ood.capture.indexing import MODES_SEE_INDEXING, VisibleIndexing
from detector_ood.capture.lookups import Lookup, Lookups, lost
from detector_ood.capture.rules import RULES, Call

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITING_DUNDERS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())}


@dataclass
class Preserved:
    """A tensor's present values. They are copied only if the detector goes on to overwrite them."""

    values: Tensor


class Trace(TorchFunctionMode):
    """While entered, follows marked tensors through this thread's torch operations."""

    def __init__(self, candidate_of: Lookup = lambda ids: ids) -> None:
        super().__init__()
        self._lookups = Lookups(candidate_of)
        self._preserved: dict[int, list[Preserved]] = {}
        self._indexing = None if MODES_SEE_INDEXING else VisibleIndexing()

    def __enter__(self) -> "Trace":
        if self._indexing:
            self._indexing.show()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._indexing:
            self._indexing.hide()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a step that is known to leave the scores where they are."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def mark(self, tensor: Tensor, first_id: int = 0) -> None:
        """Number the elements of `tensor` in row-major order."""
        self._lookups.set(tensor, lambda at: first_id + at)
        if self._indexing:
            self._indexing.add(tensor)

    def preserve(self, tensor: Tensor) -> Preserved:
        self._preserved.setdefault(tensor.untyped_storage().data_ptr(), []).append(preserved := Preserved(tensor))
        return preserved

    def origins(self, tensor: Tensor) -> np.ndarray:
        """The id behind each element of `tensor`, or `LOST`."""
        positions = np.arange(tensor.numel())
        return (self._lookups.get(tensor) or lost)(positions) if len(positions) else positions

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, lookups, name = kwargs or {}, self._lookups, func.__name__
        if not (kwargs or self._indexing or _matters(name)):
            return func(*args)
        targets = _written_to(name, args, kwargs) if kwargs or _writes_in_place(name) else ()
        for target in targets:
            for preserved in self._preserved.pop(target.untyped_storage().data_ptr(), ()):
                preserved.values = preserved.values.clone()
        result = func(*args, **kwargs)
        if self._indexing:
            self._indexing.follow(args, result)
        if name == "__get__":
            if not isinstance(result, Tensor):
                return result
            name = func.__self__.__name__
        if name == "__setitem__" and targets:
            written = lookups.get(args[2])
            lookups.write(args[0], args[1], written, args[2].shape if written else ())
            return result

        rule = RULES.get(name) if args else None
        if not targets:
            for tensor, lookup in tuple(rule(lookups, Call(func, args, kwargs, result))) if rule else ():
                lookups.set(tensor, lookup)
            return result
        if rule and "out" not in kwargs and not any(map(lookups.__contains__, (*args[1:], *kwargs.values()))):
            return result  # arithmetic in place with a constant moves nothing
        traced = list(rule(lookups, Call(func, args, kwargs, result))) if rule else []
        for target in targets:
            if own := next((lookup for tensor, lookup in traced if tensor is target), None):
                lookups.write(target, ..., own, target.shape)
            else:
                lookups.write(target)
        for tensor, lookup in traced:
            lookups.set(tensor, lookup)
        return result


def _written_to(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]:
    """The tensors that a call will change, by torch's conventions: `out=`, `inplace=` and a trailing underscore."""
    target = kwargs.get("out")
    if target is None:
        if not args or not (_writes_in_place(name) or kwargs.get("inplace")):
            return ()
        target = args[0]
    targets = target if isinstance(target, tuple | list) else [target]
    return [each for each in targets if isinstance(each, Tensor) and each.layout == torch.strided]


@cache
def _matters(name: str) -> bool:
    return name in RULES or name == "__get__" or _writes_in_place(name)


@cache
def _writes_in_place(name: str) -> bool:
    name = name.partition(".")[0]  # `torch.ops` adds an overload's name
    return name in _WRITING_DUNDERS or (name.endswith("_") and not name.endswith("__"))
