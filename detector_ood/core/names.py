"""Class names, as users and frameworks hold and spell them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML, YAMLError

from detector_ood.core.errors import OODError, listing

_MAX_LABEL = 100_000


def name_key(name: str) -> str:
    """What two spellings of one class share: `Traffic_Light` is `traffic light`."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def as_trained(name: str) -> str:
    """What a trainer that reads YAML 1.1, as Ultralytics does, made of this name: `on` is "True" and `01` is "1"."""
    if re.fullmatch(r"[-+.\d][\w.:+-]{0,30}|yes|no|on|off|null|~", name, re.IGNORECASE):
        with suppress(YAMLError, ValueError):
            return str(YAML(typ="safe", pure=True).load(f"%YAML 1.1\n--- {name}"))
    return name


def names_by_label(names: Any) -> list[str] | None:
    """From a sequence or an array, or from a dictionary between labels and names, in either direction."""
    if names is None:
        return None
    names = names.to_dict() if hasattr(names, "to_dict") else names.tolist() if hasattr(names, "tolist") else names
    if isinstance(names, str | Set) or not isinstance(names, Iterable):
        raise OODError(f"The class names are a {type(names).__name__}. Give a list, in the order of the labels.")
    if not isinstance(names, Mapping):
        names = list(names)
        if odd := [name for name in names if not isinstance(name, str | int)]:
            raise OODError(f"The class names should be text, and not {type(odd[0]).__name__}.")
        return list(map(str, names))
    pairs = [tuple(map(str, pair)) for pair in names.items()]
    if not all(isinstance(value, str) for value in names.values()):
        pairs = [pair[::-1] for pair in pairs]
    by_label = {int(label): name for label, name in pairs if label.isdecimal() and int(label) < _MAX_LABEL}
    if not pairs or len(by_label) < len(pairs):
        raise OODError(f"The class names should map each label to one name, but their keys are {listing(names)}.")
    return [by_label.get(label, "N/A") for label in range(max(by_label) + 1)]
