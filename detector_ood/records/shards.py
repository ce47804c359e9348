"""The arrays of 64 images, in a checked file of their own or for the length of one fit."""

import json  # unlike msgspec, it keeps file names that are not UTF-8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from detector_ood.core.errors import OODError
from detector_ood.core.files import write_whole
from detector_ood.core.spill import Spilt


class Shard(Protocol):
    @property
    def image_paths(self) -> list[str]: ...
    def __contains__(self, name: object) -> bool: ...
    def array(self, name: str) -> np.ndarray: ...
    def shape(self, name: str) -> Sequence[int]: ...


@dataclass(frozen=True)
class SpiltShard:
    arrays: Mapping[str, Spilt]
    image_paths: list[str]

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def array(self, name: str) -> np.ndarray:
        return self.arrays[name].read()

    def shape(self, name: str) -> Sequence[int]:
        return self.arrays[name].shape


def _checksum(array: np.ndarray, place: str) -> str:
    """`place` names the data and the shard, so a whole file that belongs elsewhere fails too."""
    digest = xxhash.xxh3_64(f"{place} {array.dtype} {array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_shard(path: Path, place: str, arrays: Mapping[str, np.ndarray], image_paths: list[str]) -> None:
    contiguous, paths = {name: np.ascontiguousarray(array) for name, array in arrays.items()}, json.dumps(image_paths)
    checked = contiguous | {"image_paths": np.frombuffer(paths.encode(), np.uint8)}
    checksums = json.dumps({name: _checksum(array, place) for name, array in checked.items()})
    write_whole(path, save(contiguous, {"image_paths": paths, "checksums": checksums}))


class _FileShard:
    def __init__(self, file: Any, place: str) -> None:
        self._file, self._place, self._notes = file, place, file.metadata()
        self._checksums = json.loads(self._notes.get("checksums", "null"))  # format 1 has none

    def __contains__(self, name: object) -> bool:
        return name in (self._checksums or self._file.keys())

    def _checked(self, name: str, array: np.ndarray) -> np.ndarray:
        if self._checksums and self._checksums[name] != _checksum(array, self._place):
            raise ValueError(f"the checksum of {name!r} does not match")
        return array

    @property
    def image_paths(self) -> list[str]:
        text = self._notes["image_paths"].encode()
        self._checked("image_paths", np.frombuffer(text, np.uint8))
        return json.loads(text)

    def array(self, name: str) -> np.ndarray:
        return self._checked(name, self._file.get_tensor(name))

    def shape(self, name: str) -> Sequence[int]:
        return self._file.get_slice(name).get_shape()


@contextmanager
def opened_shard(path: Path, place: str) -> Iterator[Shard]:
    if not path.exists():
        raise OODError(f"The records in {path.parent} are unfinished. Run the same `extract` again to finish them.")
    try:
        with safe_open(path, "numpy") as file:
            yield _FileShard(file, place)
    except (SafetensorError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise OODError(f"{path} is damaged ({error}). Delete it and run the same `extract` again.") from error
