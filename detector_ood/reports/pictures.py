"""Photos with their boxes marked familiar or unknown."""

import io
import unicodedata
from collections.abc import Sequence

from msgspec import Struct
from PIL import Image, ImageDraw

from detector_ood.core.errors import printable
from detector_ood.core.names import name_key
from detector_ood.core.outputs import PICTURE
from detector_ood.reports.fonts import drawable

FAMILIAR, UNKNOWN = "#0072b2", "#d55e00"  # distinct with any kind of colour blindness


class Box(Struct, omit_defaults=True):
    box: list[float]
    label: str
    confidence: float
    ood_log_likelihood: float
    ood_p_value: float
    is_ood: bool
    view_shares: dict[str, float]
    looks_like: str | None = None  # with the recipe `words`

    @property
    def caption(self) -> str:
        is_leftward = any(unicodedata.bidirectional(char) in ("R", "AL") for char in self.label)
        called = f"{self.confidence:.0%} {self.label}" if is_leftward else f"{self.label} {self.confidence:.0%}"
        if not self.is_ood:
            return printable(f"{'familiar' if self.ood_p_value < 1 else 'too weak to judge:'} {called}")
        return printable(f"UNKNOWN, called {called}{self.resemblance}")

    @property
    def resemblance(self) -> str:
        is_news = self.looks_like and self.looks_like != name_key(self.label)
        return f", looks like: {self.looks_like}" if is_news else ""


def annotated(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    image = image.copy()
    draw, unit = ImageDraw.Draw(image), max(round(max(image.size) / 320), 1)
    taken: list[tuple[float, float, float, float]] = []
    boxes = sorted(boxes, key=lambda each: each.is_ood)
    for each in boxes:
        draw.rectangle(each.box, outline=UNKNOWN if each.is_ood else FAMILIAR, width=unit + 1)
    for each in reversed(boxes):
        caption, font = drawable(each.caption, max(max(image.size) // 32, 11))
        _, _, width, height = (side + 2 * unit for side in draw.textbbox((0, 0), caption, font))
        x = max(min(each.box[0], image.width - width), 0)
        # Above the box, inside its top or at its bottom: the first place that no other caption has.
        places = [max(min(y, image.height - height), 0) for y in (each.box[1] - height, each.box[1], each.box[3])]
        free = [
            y
            for y in places
            if not any(x < r and left < x + width and y < b and t < y + height for left, t, r, b in taken)
        ]
        if free:
            taken.append((x, free[0], x + width, free[0] + height))
            draw.rectangle(taken[-1], fill=UNKNOWN if each.is_ood else FAMILIAR)
            draw.text((x + unit, free[0]), caption, "white", font)
    return image


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, comment=PICTURE.marks[0])
    return buffer.getvalue()
