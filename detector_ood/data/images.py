"""Image files as upright pictures, however they were stored."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageOps

from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif"}
UNREAD_SUFFIXES = {".heic", ".heif", ".jxl", ".jp2", ".mpo", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"}
AS_STORED = "as stored"
MAX_PIXELS = 170_000_000
# Naming the decoders keeps Pillow from handing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def images_among(files: Sequence[Path], notes: Counter[str]) -> list[Path]:
    """Those that can be read. Photos in other formats are counted in `notes`."""
    for file in files:
        if (suffix := file.suffix.lower()) in UNREAD_SUFFIXES:
            notes[f"{suffix} photos (left out; convert them to JPEG)"] += 1
    return list(filter(is_image, files))


def files_below(folder: Path) -> list[Path]:
    """Every file below a folder, in order, without hidden files and the leftovers of macOS archives."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise OODError(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down or cut it into tiles.") from error
    # Ultralytics replaces `Image.open` with one that, on any failure, goes on to import a HEIF decoder.
    except (OSError, SyntaxError, ValueError, ImportError) as error:
        raise OODError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


def read_image(path: StrPath, mode: str = "RGB") -> Image.Image:
    """The picture as a viewer shows it, with EXIF rotation applied. `mode` is as for `in_mode`."""
    with _opened(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return in_mode(image, mode)


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """With 8 bits in "RGB", "L" or "RGBA"; or `AS_STORED`, which keeps grey, alpha and depth, as OpenCV can."""
    is_deep = image.mode == "F" or image.mode.startswith("I")
    if mode == AS_STORED:
        if is_deep or image.mode == "L":
            return image.copy()
        mode = "RGBA" if image.has_transparency_data else "RGB"
    if is_deep:  # Pillow would clip these at 255
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise OODError(f"its values leave the range 0 to {top}")
        image = Image.fromarray((values * np.float32(255 / top)).round().astype(np.uint8))
    return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def upright_size(path: StrPath) -> tuple[int, int, int]:
    """Width and height after EXIF rotation, and the EXIF orientation (1 is upright)."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow already reports a TIFF's upright size.
        sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width, orientation) if sideways else (image.width, image.height, orientation)


def image_id(path: StrPath) -> int:
    """A 63-bit hash of the file, which follows it through renames."""
    return xxhash.xxh3_64_intdigest(Path(path).read_bytes()) >> 1


def checked_image_id(path: StrPath) -> int:
    """`image_id`, after making sure that the whole file decodes."""
    with _opened(path) as image:
        image.draft("L", (1, 1))  # a JPEG then decodes at an eighth of its size
        image.load()
    return image_id(path)
