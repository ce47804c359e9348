"""Finding files from the paths that another computer wrote down."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from detector_ood.core.errors import OODError, listing
from detector_ood.data.images import files_below, is_image


def folded(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def relocate(written: str, bases: Sequence[Path], shortest: int = 1) -> Path | None:
    """The longest tail of a written path that exists below one of `bases`; failing that, the path as it stands.

    A copy of a data set thus reads its own files, not those of the original that it still names.
    """
    text = written.replace("\\", "/")
    parts = [part for part in PureWindowsPath(text).parts if not part.endswith("\\")] or ["."]
    tails = [parts[start:] for start in range(max(len(parts) - shortest, 0) + 1)]
    # Roboflow writes `../train/images` for a folder that sits beside the file, so `..` is followed last.
    tails.sort(key=lambda tail: tail[0] == "..")
    candidates = [os.path.join(base, *tail) for tail in tails for base in bases]
    if os.path.isabs(text):
        inside = any(Path(text).is_relative_to(base) for base in bases)
        # A bare name is too little to outvote a full path that exists.
        candidates.insert(0 if inside else len(bases) * max(len(parts) - 1, 0), text)
    return next((Path(os.path.abspath(path)) for path in candidates if os.path.exists(path)), None)


class ImageFinder:
    """Looks for images where a labels file says, and then by name anywhere below `root`."""

    def __init__(self, root: Path, likely_folders: Sequence[Path]) -> None:
        self.root = root
        self.folders = [folder for folder in dict.fromkeys([*likely_folders, root]) if folder.is_dir()]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in filter(is_image, files_below(self.root)):
            index[folded(path.stem)].append(path)
        return index

    def find(self, written: str, source: Path) -> Path | None:
        path = relocate(written, self.folders, shortest=2)
        if path and path.is_file():
            return path
        wanted = PureWindowsPath(written)
        stem = wanted.stem if is_image(Path(wanted.name)) else wanted.name
        namesakes = self._by_stem.get(folded(stem)) or self._by_stem.get(folded(unquote(stem)))
        if not namesakes:
            return None

        def likeness(path: Path) -> tuple[int, bool, int]:
            tails = [[folded(part) for part in reversed(each.parent.parts)] for each in (path, wanted)]
            shared_folders = len(list(takewhile(bool, map(eq, *tails))))
            rank = self.folders.index(path.parent) if path.parent in self.folders else len(self.folders)
            return shared_folders, folded(path.suffix) == folded(wanted.suffix), -rank

        top = max(map(likeness, namesakes))
        best = [path for path in namesakes if likeness(path) == top]
        if len(best) > 1:
            raise OODError(f"{source}: {written!r} could be any of {listing(best)}. Write its path in full.")
        return best[0]


class MissingImagesError(OODError):
    def __init__(self, source: Path, missing: Sequence[str], total: int, root: Path) -> None:
        super().__init__(
            f"{source}: {len(missing):,} of {total:,} images were not found below {root}: {listing(missing, 3)}. "
            "Put them there, or remove their labels."
        )
