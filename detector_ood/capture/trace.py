"""Which logit became which kept score, found by watching the detector's own post-processing.

Each tensor that descends from a marked one gets a *lookup*: a function from flat positions in that tensor to the ids
of the marked elements they came from. Lookups are only composed while the detector runs, and evaluated afterwards for
the few kept boxes. No value is compared or changed, so ties and low precision cannot mislead it. An operation without
a rule ends the trail, which gives a refusal and never a guess.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Lookup = Callable[[np.ndarray], np.ndarray]
LOST = -1


class _Call(NamedTuple):
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


class Trace(TorchFunctionMode):
    """While entered, follows marked tensors through this thread's torch operations."""

    def __init__(self) -> None:
        super().__init__()
        self._lookups: dict[int, tuple[weakref.ref[Tensor], Lookup]] = {}

    def mark(self, tensor: Tensor, first_id: int = 0) -> None:
        """Number the elements of `tensor` in row-major order."""
        self.set(tensor, lambda at: first_id + at)

    def origins(self, tensor: Tensor) -> np.ndarray:
        """The id behind each element of `tensor`, or `LOST`."""
        positions = np.arange(tensor.numel())
        return (self.get(tensor) or _lost)(positions) if len(positions) else positions

    def get(self, value: object) -> Lookup | None:
        entry = self._lookups.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def set(self, tensor: Tensor, lookup: Lookup) -> None:
        self._lookups[id(tensor)] = weakref.ref(tensor), lookup

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__name__
        if name == "__get__":
            if not isinstance(result, Tensor):
                return result
            name = func.__self__.__name__
        if args and (rule := _RULES.get(name)):
            rule(self, _Call(func, args, kwargs, result))
        elif args and result is args[0] and name.endswith("_"):
            self._lookups.pop(id(result), None)
        return result


def _lost(at: np.ndarray) -> np.ndarray:
    return np.full_like(at, LOST)


def _pick(values: Tensor, at: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    return flat.numpy()[at] if flat.is_cpu else flat[torch.from_numpy(at).to(flat.device)].cpu().numpy()


def _numbered(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), device=device).view(tuple(shape))


def _through_view(lookup: Lookup, shape: torch.Size, take_view: Callable[[Tensor], Tensor]) -> Lookup:
    def back(at: np.ndarray) -> np.ndarray:
        view = take_view(torch.empty(shape, dtype=torch.uint8, device="cpu"))  # never touched: only strides are read
        coordinates = np.unravel_index(at, view.shape or (1,))
        start = np.full_like(at, view.storage_offset())
        return lookup(sum((axis * step for axis, step in zip(coordinates, view.stride(), strict=False)), start))

    return back


def _reshape(trace: Trace, call: _Call) -> None:
    if (lookup := trace.get(call.args[0])) and isinstance(call.result, Tensor):
        trace.set(call.result, lookup)


def _pointwise(trace: Trace, call: _Call) -> None:
    if traced := [(each.shape, lookup) for each in call.args[:2] if (lookup := trace.get(each))]:
        size = call.result.shape
        shape, lookup = next((pair for pair in traced if pair[0] == size), traced[0])
        trace.set(call.result, lookup if shape == size else _through_view(lookup, shape, lambda x: x.expand(size)))


def _view(trace: Trace, call: _Call) -> None:
    if lookup := trace.get(call.args[0]):
        func, (source, *rest), kwargs, result = call
        if isinstance(result, Tensor):
            trace.set(result, _through_view(lookup, source.shape, lambda x: func(x, *rest, **kwargs)))
            return
        for index, part in enumerate(result):
            take = lambda x, index=index: func(x, *rest, **kwargs)[index]  # noqa: E731
            trace.set(part, _through_view(lookup, source.shape, take))


def _replay(trace: Trace, call: _Call) -> None:
    """Any rearrangement, by doing the same to the elements' numbers."""
    if lookup := trace.get(call.args[0]):
        func, (source, *rest), kwargs, result = call
        shape, device = source.shape, source.device
        trace.set(result, lambda at: lookup(_pick(func(_numbered(shape, device), *rest, **kwargs), at)))


def _index(trace: Trace, call: _Call) -> None:
    if not (lookup := trace.get(call.args[0])):
        return
    source, index = call.args
    parts = index if isinstance(index, tuple) else (index,)
    if all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts):
        _view(trace, call)
    elif isinstance(index, Tensor) and index.dim() and index.dtype != torch.uint8:
        # Whole rows: the common case, and too large to replay for a dense detector.
        is_mask, length = index.dtype == torch.bool, len(source)
        row_size = math.prod(source.shape[index.dim() if is_mask else 1 :])

        def back(at: np.ndarray) -> np.ndarray:
            row, column = np.divmod(at, row_size)
            rows = np.flatnonzero(index.cpu().numpy())[row] if is_mask else _pick(index, row) % length
            return lookup(rows.astype(np.int64) * row_size + column)

        trace.set(call.result, back)
    else:
        _replay(trace, call)


def _select(trace: Trace, call: _Call) -> None:
    """`topk`, `sort` and `max` along a dimension, which say where each value was."""
    if not isinstance(call.result, tuple) or not (lookup := trace.get(call.args[0])):
        return
    values, indices = call.result
    position = 2 if call.func.__name__ == "topk" else 1
    shape = call.args[0].shape
    dim = call.args[position] if len(call.args) > position else call.kwargs.get("dim", call.kwargs.get("axis", -1))

    def back(at: np.ndarray) -> np.ndarray:
        kept_shape = list(shape)
        kept_shape[dim] = indices.shape[dim] if indices.dim() == len(shape) else 1
        coordinates = list(np.unravel_index(at, kept_shape))
        coordinates[dim] = _pick(indices, at)
        return lookup(np.ravel_multi_index(coordinates, shape))

    trace.set(values, back)


def _owners(sizes: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For parts laid end to end: which one each position falls in, and where in it."""
    ends = sizes.cumsum()
    owner = ends.searchsorted(at, side="right")
    return owner, at - (ends - sizes)[owner]


def _by_owner(lookups: Sequence[Lookup | None], owner: np.ndarray, inside: np.ndarray) -> np.ndarray:
    ids = np.empty_like(inside)
    for part in set(owner.tolist()):
        ids[owner == part] = (lookups[part] or _lost)(inside[owner == part])
    return ids


def _join(trace: Trace, call: _Call) -> None:
    lookups = [trace.get(part) for part in call.args[0]]
    if not any(lookups):
        return
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("axis", 0))
    shape, counts = call.result.shape, [part.numel() for part in call.args[0]]

    def back(at: np.ndarray) -> np.ndarray:
        outer = math.prod(shape[:dim])
        widths = np.array(counts) // outer
        row, column = np.divmod(at, widths.sum())
        owner, inside = _owners(widths, column)
        return _by_owner(lookups, owner, row * widths[owner] + inside)

    trace.set(call.result, back)


@dataclass(frozen=True, eq=False)
class _Overwritten:
    """A tensor after a run of assignments. They are kept in a list, since per-class NMS makes thousands."""

    before: Lookup
    shape: torch.Size
    device: torch.device
    writes: tuple[tuple[Any, Sequence[int], Lookup], ...]  # index, and the value's shape and lookup

    def __call__(self, at: np.ndarray) -> np.ndarray:
        sources, counts = _numbered(self.shape, self.device), [self.shape.numel()]
        start = counts[0]
        for index, shape, _ in self.writes:
            sources[index] = start + _numbered(shape, self.device)
            counts.append(math.prod(shape))
            start += counts[-1]
        owner, inside = _owners(np.array(counts), _pick(sources, at))
        return _by_owner([self.before, *(lookup for _, _, lookup in self.writes)], owner, inside)


def _assign(trace: Trace, call: _Call) -> None:
    target, index, value = call.args
    before, written = trace.get(target), trace.get(value)
    if before or written:
        writes = ((index, value.shape if written else (), written or _lost),)
        if isinstance(before, _Overwritten) and before.shape == target.shape:
            trace.set(target, replace(before, writes=before.writes + writes))
        else:
            trace.set(target, _Overwritten(before or _lost, target.shape, target.device, writes))


_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "sigmoid", "exp", "log", "sqrt", "clamp", "clip")
_NAMES = {
    _reshape: "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as contiguous clone detach data "
    "to type type_as float half bfloat16 double cpu cuda",
    _pointwise: "softmax log_softmax "
    + " ".join(f"{name} {name}_ __{name}__ __r{name}__ __i{name}__" for name in _ARITHMETIC),
    _view: "permute transpose t T mT movedim expand expand_as select narrow split split_with_sizes chunk unbind",
    _replay: "gather index_select masked_select take_along_dim repeat repeat_interleave flip",
    _index: "__getitem__",
    _select: "topk sort max min",
    _join: "cat concat concatenate stack",
    _assign: "__setitem__",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
