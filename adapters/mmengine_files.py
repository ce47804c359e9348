"""Checkpoints that MMEngine's training wrote. They hold its log too, which torch's safe loader does not know."""

import pickle
from collections import Counter, OrderedDict
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath


class _Unused:
    """Stands in for the log's objects, and for `getattr`, by which they name their methods."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _allowed() -> dict[str, Any]:
    arrays = {"_reconstruct": np.zeros(1).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    kinds = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    unused = ("mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr", "__builtin__.getattr")
    return {
        **{f"numpy.{core}.multiarray.{name}": each for core in ("core", "_core") for name, each in arrays.items()},
        **{f"numpy.dtypes.{kind.__name__}": kind for kind in kinds},
        **dict.fromkeys(unused, _Unused),
        **{f"{module}.bytes": bytes for module in ("builtins", "__builtin__")},
        "_codecs.encode": str.encode,
        "collections.Counter": Counter,
        "mmengine.config.config.ConfigDict": OrderedDict,
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
    }


class _OnlyAllowed(pickle.Unpickler):
    """Before torch 2.6, the safe loader cannot be told of further classes."""

    def find_class(self, module: str, name: str) -> Any:
        known = torch._weights_only_unpickler._get_allowed_globals() | _allowed()
        if (found := known.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name}")
        return found


def read_weights(path: StrPath) -> dict[str, Any]:
    """Runs no code from the file."""
    try:
        if torch.__version__ < "2.6":
            safe = SimpleNamespace(
                __name__="pickle", Unpickler=_OnlyAllowed, load=lambda file, **_: _OnlyAllowed(file).load()
            )
            return torch.load(path, "cpu", safe)
        with torch.serialization.safe_globals([(each, name) for name, each in _allowed().items()]):
            return torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if "GLOBAL" in line), str(error))
        raise OODError(
            f"{path} is damaged, or holds more than weights and MMEngine's log ({cause.partition(' was ')[0][:200]}). "
            "If you trust it, load it yourself and save its `state_dict` and `meta` alone."
        ) from error
