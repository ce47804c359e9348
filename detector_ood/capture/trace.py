"""Which logit became which kept score, found by watching the detector's own post-processing.

Each tensor that descends from a marked one gets a *lookup*: a function from flat positions in that tensor to the ids
of the marked elements they came from. Lookups are only composed while the detector runs, and evaluated afterwards for
the few kept boxes. No value is compared or changed, so ties and low precision cannot mislead it. An operation without
a rule ends the trail, also in every tensor whose memory it writes to. That gives a refusal and never a guess.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from detector_ood.capture.indexing import MODES_SEE_INDEXING, VisibleIndexing
from detector_ood.capture.lookups import Lookups, lost
from detector_ood.capture.rules import RULES, Call


class Trace(TorchFunctionMode):
    """While entered, follows marked tensors through this thread's torch operations."""

    def __init__(self) -> None:
        super().__init__()
        self._lookups = Lookups()
        self._indexing = None if MODES_SEE_INDEXING else VisibleIndexing()

    def __enter__(self) -> "Trace":
        if self._indexing:
            self._indexing.show()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._indexing:
            self._indexing.hide()

    def mark(self, tensor: Tensor, first_id: int = 0) -> None:
        """Number the elements of `tensor` in row-major order."""
        self._lookups.set(tensor, lambda at: first_id + at)
        if self._indexing:
            self._indexing.add(tensor)

    def origins(self, tensor: Tensor) -> np.ndarray:
        """The id behind each element of `tensor`, or `LOST`."""
        positions = np.arange(tensor.numel())
        return (self._lookups.get(tensor) or lost)(positions) if len(positions) else positions

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, lookups = kwargs or {}, self._lookups
        result = func(*args, **kwargs)
        if self._indexing:
            self._indexing.follow(args, result)
        name = func.__name__
        if name == "__get__":
            if not isinstance(result, Tensor):
                return result
            name = func.__self__.__name__
        if name == "__setitem__":
            target, index, value = args
            written = lookups.get(value)
            lookups.write(target, index, written, value.shape if written else ())
            return result

        rule, targets = RULES.get(name) if args else None, _written_to(name, args, kwargs, result)
        if rule and targets and "out" not in kwargs and args[0] in lookups:
            return result  # arithmetic in place moves nothing
        traced = list(rule(lookups, Call(func, args, kwargs, result))) if rule else []
        for target in targets:
            if lookup := next((lookup for tensor, lookup in traced if tensor is target), None):
                lookups.write(target, ..., lookup, target.shape)
            else:
                lookups.write(target)
        for tensor, lookup in traced:
            lookups.set(tensor, lookup)
        return result


def _written_to(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Sequence[Tensor]:
    """The tensors that a call has changed, by torch's conventions: `out=`, `inplace=` and a trailing underscore."""
    name = name.partition(".")[0]  # `torch.ops` adds an overload's name
    target = kwargs.get("out")
    if target is None:
        is_mutator = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        is_operator = name.startswith("__i") and args and result is args[0]
        if not args or not (is_mutator or is_operator or kwargs.get("inplace")):
            return ()
        target = args[0]
    return [each for each in (target if isinstance(target, tuple | list) else [target]) if isinstance(each, Tensor)]
