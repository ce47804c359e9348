"""Where each element of a tensor came from, kept true when memory that the tensor shares is written to."""

import bisect
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Lookup = Callable[[np.ndarray], np.ndarray]  # from flat positions in a tensor to the ids of marked elements
LOST = -1


def lost(at: np.ndarray) -> np.ndarray:
    return np.full_like(at, LOST)


def from_parts(lookups: Sequence[Lookup | None], sizes: np.ndarray, at: np.ndarray, row: Any = 0) -> np.ndarray:
    """The ids at positions in parts that are laid end to end. If each part has several rows, `row` says which."""
    ends, ids = sizes.cumsum(), np.empty_like(at)
    owner = ends.searchsorted(at, side="right")
    inside = at - (ends - sizes)[owner] + row * sizes[owner]
    for part in set(owner.tolist()):
        ids[owner == part] = (lookups[part] or lost)(inside[owner == part])
    return ids


def snapshot(index: Any) -> Any:
    """A copy of an index. Lookups read it later, when the detector may have changed the original."""
    if isinstance(index, Tensor):
        return index.clone()
    if isinstance(index, slice):
        return slice(snapshot(index.start), snapshot(index.stop), snapshot(index.step))
    if type(index) in (tuple, list):
        return type(index)(map(snapshot, index))
    return index.copy() if isinstance(index, np.ndarray) else index


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def places(self, at: np.ndarray) -> np.ndarray:
        if not self.shape:
            return np.full_like(at, self.offset)
        return np.dot(self.strides, np.unravel_index(at, self.shape)) + self.offset


class _Write(NamedTuple):
    time: int
    target: Layout
    element_size: int
    at: Any  # the index
    value_shape: Sequence[int]
    value: Lookup | None


@dataclass(frozen=True, eq=False)
class _Overwritten:
    """A tensor after writes to its storage. They stay in one list, since per-class NMS makes thousands."""

    before: Lookup
    layout: Layout
    element_size: int
    storage_size: int
    log: list[_Write]
    span: slice  # the writes that count

    @cached_property
    def _sources(self) -> np.ndarray:
        """For each place in the storage: 0 if untouched, else the number from 1 of the element last written there."""
        sources, start = np.zeros(self.storage_size, np.int64), 1  # unlike torch's, these zeros cost nothing until used
        for write in self.log[self.span]:
            count = math.prod(write.value_shape)
            numbers = torch.arange(start, start + count).view(tuple(write.value_shape))
            torch.from_numpy(sources).as_strided(*write.target)[_on_cpu(write.at)] = numbers
            start += count
        return sources

    def __call__(self, at: np.ndarray) -> np.ndarray:
        writes = self.log[self.span]
        if any(write.element_size != self.element_size for write in writes):
            return lost(at)
        source, ids = self._sources[self.layout.places(at)], np.empty_like(at)
        if (untouched := source == 0).any():
            ids[untouched] = self.before(at[untouched])
        if not untouched.all():
            sizes = np.array([math.prod(write.value_shape) for write in writes])
            ids[~untouched] = from_parts([write.value for write in writes], sizes, source[~untouched] - 1)
        return ids


def _on_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_cpu, index))
    return index.cpu() if isinstance(index, Tensor) else index


class Lookups:
    """Each followed tensor's lookup. Writes are noted by storage, so they reach every view of the same memory."""

    def __init__(self, candidate_of: Lookup) -> None:
        self.candidate_of = candidate_of  # from ids to a number that the elements of one candidate box share
        self._entries: dict[int, tuple[weakref.ref[Tensor], Lookup, int]] = {}
        self._writes: dict[int, list[_Write]] = defaultdict(list)
        self._time = 0

    def __contains__(self, value: object) -> bool:
        entry = self._entries.get(id(value))
        return entry is not None and entry[0]() is value

    def get(self, value: Any) -> Lookup | None:
        if value not in self:
            return None
        _, lookup, time = self._entries[id(value)]
        if time == self._time:
            return lookup
        storage, size = value.untyped_storage(), value.element_size()
        log = self._writes.get(storage.data_ptr())
        if not log or log[-1].time <= time:  # earlier writes may have been to memory that was since freed
            return lookup
        span = slice(bisect.bisect(log, time, key=lambda write: write.time), len(log))
        return _Overwritten(lookup, Layout.of(value), size, storage.nbytes() // size, log, span)

    def set(self, tensor: Tensor, lookup: Lookup) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), lookup, self._time

    def write(self, target: Tensor, index: Any = ..., value: Lookup | None = None, shape: Sequence[int] = ()) -> None:
        """Note `target[index] = x`, where x has that lookup and shape. Without a lookup, those elements are lost."""
        if value and target not in self:
            self.set(target, lost)
        self._time += 1
        write = _Write(self._time, Layout.of(target), target.element_size(), snapshot(index), shape, value)
        self._writes[target.untyped_storage().data_ptr()].append(write)
