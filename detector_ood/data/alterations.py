"""What an ordinary camera does to a picture on a bad day. A fit sees such copies, so that they raise no alarm."""

import io
import random

from PIL import Image, ImageEnhance, ImageFilter


def blurred(image: Image.Image, strength: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur((1 + 2 * strength) * max(image.size) / 640))


def faded(image: Image.Image, strength: float) -> Image.Image:
    return ImageEnhance.Color(image).enhance(max(0.4 - strength, 0))


def darkened(image: Image.Image, strength: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(0.6 - 0.4 * strength)


def compressed(image: Image.Image, strength: float) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=round(30 - 22 * strength))
    return Image.open(file).convert(image.mode)


def flattened(image: Image.Image, strength: float) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(0.6 - 0.35 * strength)


ALTERABLE_MODES = ("L", "RGB", "RGBA")
ALTERATIONS = (blurred, faded, darkened, compressed, flattened)


def altered(image: Image.Image, seed: int) -> Image.Image:
    """The picture after one alteration. Successive seeds take the kinds in turn, each at a random strength."""
    if image.mode == "RGBA":  # the fourth channel may be depth or heat
        return Image.merge("RGBA", [*altered(image.convert("RGB"), seed).split(), image.getchannel("A")])
    return ALTERATIONS[seed % len(ALTERATIONS)](image, random.Random(seed).random())
