"""An image that came from memory and not from a file."""

from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image

from detector_ood.core.errors import OODError
from detector_ood.core.spill import Spill, Spilt
from detector_ood.data.images import in_mode


@dataclass(frozen=True)
class Held:
    """It waits on disk, since a data loader may give more than memory holds, and other pixels each time."""

    pixels: Spilt  # (H, W, C)
    id: int

    @classmethod
    def of(cls, pixels: np.ndarray, spill: Spill) -> "Held":
        return cls(spill.put(pixels), xxhash.xxh3_64_intdigest(pixels.tobytes()) >> 1)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def picture(self, mode: str) -> Image.Image:
        pixels = self.pixels.read()
        channels, low, high = pixels.shape[2], pixels.min(), pixels.max()
        is_deep = channels == 1 and pixels.dtype == np.uint16
        if channels not in (1, 3, 4) or not (is_deep or 0 <= low <= high <= 255):
            raise OODError(
                f"An image has {channels} channels with values from {low:.3g} to {high:.3g}. This detector prepares "
                "its images itself, so give them without normalisation: 1, 3 or 4 channels, from 0 to 1 or to 255."
            )
        if pixels.dtype != np.uint8 and not is_deep:
            pixels = (pixels * (255 if pixels.dtype.kind == "f" and high <= 1 else 1)).round().astype(np.uint8)
        return in_mode(Image.fromarray(pixels[..., 0] if channels == 1 else pixels), mode)
