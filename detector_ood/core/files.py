"""Reading users' text files within limits, and writing files whole or not at all."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from detector_ood.core.errors import OODError

StrPath = str | os.PathLike[str]

MIB = 2**20
MAX_TEXT_BYTES = 256 * MIB
MAX_YAML_BYTES = 1 * MIB
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 1_000_000


def check_size(path: Path, limit: int) -> None:
    if not path.is_file():
        raise OODError(f"{path} is not a file. Check the path.")
    if (size := path.stat().st_size) > limit:
        raise OODError(f"{path} has {size / MIB:,.1f} MiB; the limit for such a file is {limit // MIB:,} MiB.")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    check_size(path, limit)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OODError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """The lines that hold something, stripped."""
    return [text for line in read_text(path).split("\n") if (text := line.strip())]


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping whose scalars all stay text, so that a class called `007` or `no` keeps its name."""
    parser = YAML(typ="base")
    parser.max_depth = MAX_YAML_DEPTH
    try:
        content = parser.load(read_text(path, MAX_YAML_BYTES))
        values = _count_values(content, {})
    except (YAMLError, RecursionError, TypeError) as error:
        raise OODError(f"{path} is not valid YAML, or nests deeper than {MAX_YAML_DEPTH} levels: {error}") from error
    if values > MAX_YAML_VALUES:
        raise OODError(f"{path} expands to more than {MAX_YAML_VALUES:,} values through its aliases.")
    if not isinstance(content, dict):
        raise OODError(f"{path} should hold `key: value` lines.")
    return content


def _count_values(node: Any, counted: dict[int, int]) -> int:
    if not isinstance(node, dict | list):
        return 1
    if id(node) not in counted:
        children = node.values() if isinstance(node, dict) else node
        counted[id(node)] = 1 + sum(_count_values(child, counted) for child in children)
    return counted[id(node)]


def write_whole(path: StrPath, content: bytes | str) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file as it was."""
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {path}: {error.strerror}. Any earlier file there is unchanged."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OODError(
            f"{path} cannot be written: it is a folder, or lies where you may not write. Choose another path."
        )


def refuse_overwriting(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Raise if an output is one of the inputs, under any name."""

    def existing(paths: Iterable[StrPath | None]) -> dict[tuple[int, int], StrPath]:
        found = ((path, os.stat(path)) for path in paths if path and os.path.exists(path))
        return {(status.st_dev, status.st_ino): path for path, status in found}

    if written := existing(outputs):
        for clash in written.keys() & existing(inputs).keys():
            raise OODError(f"The output {written[clash]} is also an input. Choose another output path.")
