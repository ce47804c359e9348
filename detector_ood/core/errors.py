"""The one exception that the library raises for input it cannot use."""

from collections.abc import Iterable
from importlib import import_module
from itertools import islice
from types import ModuleType

_HARMLESS = "\n\u00a0\u2009\u202f\u3000\u200c\u200d"  # spaces and joiners that ordinary names have


class OODError(ValueError):
    """Something a user can put right. The message names the cause and the remedy."""


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, quoted so that spaces and control characters show."""
    shown = [repr(str(item)) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "") or "none"


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() or char in _HARMLESS else repr(char)[1:-1] for char in str(text))


def require(module: str, package: str | None = None, *, extra: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it: by its name, or as an extra of this package."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        name = package or module.partition(".")[0]
        target = f'".[{extra}]" (in detector-ood\'s folder)' if extra else name
        raise OODError(f"This needs {name} ({error}). Install it with: pip install {target}") from error
