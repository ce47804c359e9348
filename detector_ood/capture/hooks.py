"""Forward hooks that last for one call and report to one thread."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

Listener = Callable[[tuple[Any, ...], Any], None]

_thread = threading.local()
_lock = threading.Lock()
_users: Counter[nn.Module] = Counter()
_handles: dict[nn.Module, RemovableHandle] = {}


def _report(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    # One plain function serves all threads, so a detector that is called, copied or saved meanwhile is unaffected.
    for listener in getattr(_thread, "listeners", {}).get(module, ()):
        listener(args, output)


@contextmanager
def listening(listeners: Mapping[nn.Module, list[Listener]]) -> Iterator[None]:
    """Hand each module's arguments and output to its listeners whenever this thread calls it."""
    outer, _thread.listeners = getattr(_thread, "listeners", {}), listeners
    with _lock:
        for module in listeners:
            if not _users[module]:
                _handles[module] = module.register_forward_hook(_report)
            _users[module] += 1
    try:
        yield
    finally:
        _thread.listeners = outer
        with _lock:
            for module in listeners:
                _users[module] -= 1
                if not _users[module]:
                    _handles.pop(module).remove()
                    del _users[module]
