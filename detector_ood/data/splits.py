"""Which names of files and folders stand for a split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

KINDS = ("train", "val", "test")
_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_OTHER_SPLITS = ("trainval", "dev", "eval", "holdout", "unlabeled", "unlabelled", "extra")


def canonical(name: str) -> str:
    """`val` for `valid` and `val2017`."""
    bare = name.lower().rstrip("0123456789")
    return _ALIASES.get(bare, bare)


def split_word(name: str) -> str:
    """The one word of a file's name that is a split, such as `val` in `lvis_v1_val`; or else the whole name."""
    words = [word for word in re.split(r"[-_. ]", name) if canonical(word) in KINDS]
    return words[0] if len(words) == 1 else name


def split_folders(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of each `train`, `val` or `test` folder. One that stands alone among `bus` and `car` is a class."""
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    places = [file.relative_to(root).parts[:-1] for file in files]
    for folders in set(places):
        for depth, name in enumerate(folders):
            children[folders[:depth]].add(canonical(name))
    splitting = {
        parent for parent, names in children.items() if len(names & {*KINDS}) > 1 or names <= {*KINDS, *_OTHER_SPLITS}
    }
    splits = defaultdict(list)
    for file, folders in zip(files, places, strict=True):
        names = (name for at, name in enumerate(folders) if canonical(name) in KINDS and folders[:at] in splitting)
        if split := next(names, None):
            splits[split].append(file)
    return splits
