"""A font for any caption. Pillow's own has little more than ASCII, so the others are the system's."""

import logging
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import ImageFont

# Pillow looks for these in the system's folders: Linux, macOS, Windows.
_NAMES = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf")
log = logging.getLogger(__name__)
_NO_CHARACTER = "\U0010ffff"


def _files(text: str) -> Iterator[str]:
    yield from _NAMES
    if (spec := find_spec("matplotlib")) and spec.origin:
        yield str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")
    if program := shutil.which("fc-match"):
        wanted = ":charset=" + " ".join(f"{ord(char):x}" for char in set(text))
        yield subprocess.run([program, "--format=%{file}", wanted], capture_output=True, text=True).stdout


def _lacking(font: Any, text: str) -> set[str]:
    font = font.font_variant(layout_engine=ImageFont.Layout.BASIC)  # shaping would add a ring to a lone mark
    box = bytes(font.getmask(_NO_CHARACTER))
    return {char for char in set(text) if not (char.isascii() or char.isspace()) and bytes(font.getmask(char)) == box}


@lru_cache(1)
def _ask_for_fonts() -> None:
    log.warning("No font here has all the class names' characters, so captions spell them out. Install the Noto fonts.")


@lru_cache(256)
def _font_for(characters: str, size: int) -> tuple[Any, set[str]]:
    best = ImageFont.load_default(size)
    lacking = _lacking(best, characters)
    for file in _files(characters):
        if not lacking:
            break
        with suppress(OSError):
            if len(own := _lacking(font := ImageFont.truetype(file, size), characters)) < len(lacking):
                best, lacking = font, own
    if lacking:
        _ask_for_fonts()
    return best, lacking


def drawable(text: str, size: int) -> tuple[str, Any]:
    """The text and a font for it. A character that no font here has is spelt out, and never left as an empty box."""
    font, lacking = _font_for("".join(sorted({char for char in text if not char.isascii()})), size)
    return "".join(ascii(char)[1:-1] if char in lacking else char for char in text), font
