import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from detector_ood import OODError, load_dataset
from detector_ood.data import read_image
from tests.data.test_formats import coco

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA")),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA")),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("16-bit.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY / np.float32(255))),
    ],
)
def test_every_mode_gives_the_same_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.stack([GREY] * 3, -1))


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_exif_rotation_still_frame_their_object(tmp_path, orientation, name):
    image, exif = Image.new("RGB", (100, 80)), Image.Exif()
    image.paste("white", (10, 20, 40, 60))
    exif[0x0112] = orientation
    image.save(tmp_path / name, exif=exif)
    (tmp_path / "x.json").write_text(coco())
    [sample] = load_dataset(tmp_path)
    assert sample.boxes.tolist() == [list(read_image(sample.image_path).point(lambda value: value > 128).getbbox())]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_100, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content, header = (tmp_path / "a.png").read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(OODError, match="more than 170,000,000 pixels"):
        read_image(tmp_path / "a.png")
