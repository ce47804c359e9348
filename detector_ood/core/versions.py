"""Reading the JSON that describes a stored file, after checking its format version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from detector_ood.core.errors import OODError

_T = TypeVar("_T")


class _Versioned(msgspec.Struct):
    format_version: int


def decode_versioned(text: str, kind: type[_T], newest: int, path: Path) -> _T:
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            raise OODError(
                f"{path} has format version {version}, newer than this release reads ({newest}). Upgrade detector-ood."
            )
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise OODError(f"{path} is damaged, or not ours ({error}). Copy it again, or use another path.") from error
