"""Arrays that wait on disk, in a file without a name, so that nothing is left of it however the process ends."""

import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np


class Spill:
    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, array: np.ndarray) -> "Spilt":
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(array.tobytes())
        return Spilt(self, start, array.shape, array.dtype)

    def read_into(self, array: np.ndarray, start: int) -> None:
        with self._lock:
            self._file.seek(start)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Spilt:
    spill: Spill
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        self.spill.read_into(array := np.empty(self.shape, self.dtype), self.start)
        return array
