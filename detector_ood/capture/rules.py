"""How each torch operation moves elements. A rule yields the tensors of a result with their lookups."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detector_ood.capture.lookups import LOST, Layout, Lookup, Lookups, from_parts, snapshot

Traced = Iterator[tuple[Tensor, Lookup]]


class Call(NamedTuple):
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    def dim(self, position: int, default: int) -> int:
        if len(self.args) > position:
            return self.args[position]
        return self.kwargs.get("dim", self.kwargs.get("axis", default))

    def again(self) -> Callable[[Tensor], Any]:
        """The same operation, for another first argument."""
        func, rest = self.func, snapshot(list(self.args[1:]))
        options = {name: snapshot(value) for name, value in self.kwargs.items() if name != "out"}
        return lambda source: func(source, *rest, **options)


def _pick(values: Tensor, at: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    return flat.numpy()[at] if flat.is_cpu else flat[torch.from_numpy(at).to(flat.device)].cpu().numpy()


def _through_view(lookup: Lookup, shape: torch.Size, take_view: Callable[[Tensor], Tensor]) -> Lookup:
    # The empty tensor is never touched: only its view's strides are read.
    return lambda at: lookup(Layout.of(take_view(torch.empty(shape, dtype=torch.uint8, device="cpu"))).places(at))


def _through_layout(lookup: Lookup, layout: Layout, at: np.ndarray) -> np.ndarray:
    return lookup(layout.places(at))


def _reshape(lookups: Lookups, call: Call) -> Traced:
    if call.result is not call.args[0] and isinstance(call.result, Tensor) and (lookup := lookups.get(call.args[0])):
        yield call.result, lookup


def _pointwise(lookups: Lookups, call: Call) -> Traced:
    """The first traced operand is the origin, unless the operation blends the scores of two candidates."""
    operands = (*call.args, *(value for name, value in call.kwargs.items() if name != "out"))
    if not (traced := [(each.shape, lookup) for each in operands if (lookup := lookups.get(each))]):
        return
    size, candidate_of = call.result.shape, lookups.candidate_of
    whole = [lookup for shape, lookup in traced if shape == size]  # a broadcast one is a factor that boxes share
    if not whole:
        yield call.result, _through_view(traced[0][1], traced[0][0], lambda x: x.expand(size))
        return

    def unblended(at: np.ndarray) -> np.ndarray:
        ids, *others = (lookup(at) for lookup in whole)
        for other in others:
            ids = np.where((other == LOST) | (candidate_of(other) == candidate_of(ids)), ids, LOST)
        return ids

    yield call.result, whole[0] if len(whole) == 1 else unblended


def _view(lookups: Lookups, call: Call) -> Traced:
    source = call.args[0]
    if not (lookup := lookups.get(source)):
        return
    is_one = isinstance(call.result, Tensor)
    take_view = None if source.is_contiguous() else call.again()
    for index, part in enumerate([call.result] if is_one else call.result):
        if take_view is None:  # positions in the source are then places in its memory
            layout = Layout(part.shape, part.stride(), part.storage_offset() - source.storage_offset())
            yield part, partial(_through_layout, lookup, layout)
        else:
            take_part = take_view if is_one else lambda x, index=index: take_view(x)[index]
            yield part, _through_view(lookup, source.shape, take_part)


def _replay(lookups: Lookups, call: Call) -> Traced:
    """Any rearrangement, by doing the same to the elements' numbers."""
    if lookup := lookups.get(call.args[0]):
        shape, device, rearrange = call.args[0].shape, call.args[0].device, call.again()

        def back(at: np.ndarray) -> np.ndarray:
            return lookup(_pick(rearrange(torch.arange(shape.numel(), device=device).view(shape)), at))

        yield call.result, back


def _index(lookups: Lookups, call: Call) -> Traced:
    source, index = call.args
    if source not in lookups:
        return
    parts = index if isinstance(index, tuple) else (index,)
    if all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts):
        yield from _view(lookups, call)
    elif isinstance(index, Tensor) and index.dim() and index.dtype != torch.uint8 and (lookup := lookups.get(source)):
        # Whole rows: the common case, and too large to replay for a dense detector.
        is_mask, length, index = index.dtype == torch.bool, len(source), snapshot(index)
        row_size = math.prod(source.shape[index.dim() if is_mask else 1 :])

        def back(at: np.ndarray) -> np.ndarray:
            row, column = np.divmod(at, row_size)
            rows = np.flatnonzero(index.cpu().numpy())[row] if is_mask else _pick(index, row) % length
            return lookup(rows.astype(np.int64) * row_size + column)

        yield call.result, back
    else:
        yield from _replay(lookups, call)


def _select(lookups: Lookups, call: Call) -> Traced:
    """`topk`, `sort` and `max` along a dimension, which say where each value was."""
    if not isinstance(call.result, tuple) or not (lookup := lookups.get(call.args[0])):
        return
    values, indices = call.result[0], snapshot(call.result[1])
    shape, dim = call.args[0].shape, call.dim(2 if call.func.__name__ == "topk" else 1, default=-1)

    def back(at: np.ndarray) -> np.ndarray:
        kept_shape = list(shape)
        kept_shape[dim] = indices.shape[dim] if indices.dim() == len(shape) else 1
        coordinates = list(np.unravel_index(at, kept_shape))
        coordinates[dim] = _pick(indices, at)
        return lookup(np.ravel_multi_index(coordinates, shape))

    yield values, back


def _join(lookups: Lookups, call: Call) -> Traced:
    parts = [lookups.get(part) for part in call.args[0]]
    if not any(parts):
        return
    outer, counts = math.prod(call.result.shape[: call.dim(1, default=0)]), [part.numel() for part in call.args[0]]

    def back(at: np.ndarray) -> np.ndarray:
        widths = np.array(counts) // outer
        row, column = np.divmod(at, widths.sum())
        return from_parts(parts, widths, column, row)

    yield call.result, back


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
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
