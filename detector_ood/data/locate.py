"""Finding files from the paths that another computer wrote down."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePath, PureWindowsPath
from urllib.parse import unquote

from detector_ood.core.errors import OODError, listing
from detector_ood.data.images import files_below, is_image


def folded(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def relocate(written: str, bases: Sequence[Path], shortest: int = 1) -> Path | None:
    """The path as it stands, from one of `bases`; failing that, its longest tail that exists below one."""
    text = written.replace("\\", "/")
    parts = [part for part in PureWindowsPath(text).parts if not part.endswith("\\")] or ["."]
    tails = [text, *("/".join(parts[start:]) for start in range(max(len(parts) - shortest, 0) + 1))]
    candidates = (os.path.join(base, tail) for tail in dict.fromkeys(tails) for base in bases)
    return next((Path(os.path.abspath(path)) for path in candidates if os.path.exists(path)), None)


def endings(path: PurePath, stem: str) -> list[tuple[str, ...]]:
    """Keys for a file: its stem, then with ever more of its folders."""
    parts = tuple(map(folded, (stem, *reversed(path.parent.parts))))
    return [parts[:length] for length in range(1, len(parts) + 1)]


class Namesakes:
    """Files by name, whatever their case and suffix."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_ending = defaultdict(list)
        for file in files:
            for key in endings(file, file.stem):
                self._by_ending[key].append(file)

    def of(self, path: PurePath, stem: str) -> list[Path]:
        """Those that share most of the path's last folders; and of those, any that are spelt the very same."""
        found = next((self._by_ending[key] for key in reversed(endings(path, stem)) if key in self._by_ending), [])
        return [file for file in found if file.stem == stem] or found


class ImageFinder:
    """Looks for images where a labels file says, and then by name anywhere below `root`."""

    def __init__(self, root: Path, likely_folders: Sequence[Path]) -> None:
        self.root = root
        self.folders = [folder for folder in dict.fromkeys([*likely_folders, root]) if folder.is_dir()]

    @cached_property
    def _namesakes(self) -> Namesakes:
        return Namesakes(filter(is_image, files_below(self.root)))

    def find(self, written: str, source: Path) -> Path | None:
        path = relocate(written, self.folders, shortest=2)
        if path and path.is_file():
            return path
        wanted = PureWindowsPath(written)
        stem = wanted.stem if is_image(Path(wanted.name)) else wanted.name
        if not (namesakes := self._namesakes.of(wanted, stem) or self._namesakes.of(wanted, unquote(stem))):
            return None

        def likeness(path: Path) -> tuple[bool, int]:
            rank = self.folders.index(path.parent) if path.parent in self.folders else len(self.folders)
            return folded(path.suffix) == folded(wanted.suffix), -rank

        top = max(map(likeness, namesakes))
        best = [path for path in namesakes if likeness(path) == top]
        if len(best) > 1:
            raise OODError(f"{source}: {written!r} could be any of {listing(best)}. Write its path in full.")
        return best[0]


class MissingImagesError(OODError):
    def __init__(self, source: Path, missing: Sequence[str], total: int, root: Path) -> None:
        super().__init__(
            f"{source}: {len(missing):,} of {total:,} images were not found below {root}: {listing(missing, 3)}. "
            "Put them there, or go without them: `load_dataset(..., skip_missing=True)` or --skip-missing."
        )
