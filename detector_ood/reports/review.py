"""The review page: one HTML file that works offline."""

import base64
import io
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from PIL import Image

from detector_ood.core.boxes import even_sample
from detector_ood.core.errors import OODError, printable
from detector_ood.discovery.answers import FORMAT, packed
from detector_ood.discovery.groups import Group
from detector_ood.records.records import Records

log = logging.getLogger(__name__)
MAX_SHOWN = 5000
_CROP_SIDE, _MARGIN = 128, 0.08
_PHOTO_SIDE, _ALL_PHOTO_PIXELS = 900, 500e6  # with many photos, each gets smaller


def review_page(
    groups: Sequence[Group], records: Records, views: list[str], picture: Callable[[int], Image.Image], max_boxes: int
) -> str:
    sizes = np.array([len(group.objects) for group in groups], dtype=int)
    quotas = np.bincount(
        np.repeat(np.arange(len(groups)), sizes)[even_sample(np.repeat(np.arange(len(groups)), sizes), max_boxes, 0)],
        minlength=len(groups),
    )
    # Spread from the most typical to the least, so that what is left out is like what is shown.
    shown = [
        group.objects[np.linspace(0, size - 1, quota).astype(int)]
        for group, size, quota in zip(groups, sizes, quotas, strict=True)
    ]
    boxes = records[np.concatenate([np.zeros(0, int), *shown])]
    images, photo_of = np.unique(boxes.image, return_inverse=True)
    side = min(_PHOTO_SIDE, int((_ALL_PHOTO_PIXELS / max(len(images), 1)) ** 0.5))

    def pictures(index: int) -> tuple[str, tuple[int, int], dict[int, str]]:
        try:
            photo = picture(images[index])
        except OODError:
            return "", (1, 1), {}
        crops = {
            int(row): _jpeg(_crop(photo, boxes.boxes[row]), _CROP_SIDE) for row in np.flatnonzero(photo_of == index)
        }
        return _jpeg(photo, min(side, max(photo.size))), photo.size, crops

    with ThreadPoolExecutor() as pool:
        photos = list(pool.map(pictures, range(len(images))))
    if lost := sum(not photo for photo, _, _ in photos):
        if lost == len(photos):
            raise OODError(
                f"The photos are no longer where the records say ({records.image_paths[images[0]]}). "
                "Give their folder and the detector."
            )
        log.warning("%d of %d photos are not where the records say, so the page cannot show them", lost, len(photos))
    crops = {row: crop for _, _, own in photos for row, crop in own.items()}
    content = {
        "header": {
            "format": FORMAT,
            "detector": msgspec.to_builtins(records.detector),
            "view_sizes": {name: records.views[name].shape[1] for name in views},
        },
        "groups": [
            {
                "title": printable(group),
                "objects": len(group.objects),
                "count": len(own),
                "name": group.name if group.has_name else "",
            }
            for group, own in zip(groups, shown, strict=True)
        ],
        "photos": [
            {"path": printable(records.image_paths[image]), "id": str(records.image_ids[image]), "size": size}
            for image, (_, size, _) in zip(images, photos, strict=True)
        ],
        "boxes": [
            {"photo": photo, "box": [round(each, 1) for each in box], "label": label, "confidence": round(score, 2)}
            for photo, box, label, score in zip(
                photo_of.tolist(), boxes.boxes.tolist(), boxes.labels.tolist(), boxes.scores.tolist(), strict=True
            )
        ],
    }
    content["store"] = xxhash.xxh3_64_hexdigest(json.dumps(content["header"]).encode())
    heavy = {
        "crop": [crops.get(row, "") for row in range(len(boxes))],
        "photo": [each[0] for each in photos],
        "views": packed({name: boxes.views[name] for name in views}),
    }
    # A browser only stores these, and the script decodes each when it is wanted.
    blobs = "".join(
        f'<script type="text/plain" id="{kind}{index}">{text}</script>\n'
        for kind, texts in heavy.items()
        for index, text in enumerate(texts)
    )
    page, script = (Path(__file__).with_suffix(suffix).read_text(encoding="utf-8") for suffix in (".html", ".js"))
    data = json.dumps(content).replace("<", "\\u003c")
    return f'{page}{blobs}<script type="application/json" id="data">{data}</script>\n<script>\n{script}</script>\n'


def _crop(photo: Image.Image, box: np.ndarray) -> Image.Image:
    margin = _MARGIN * (box[2:] - box[:2]) + 1
    left, top, right, bottom = (
        np.concatenate([box[:2] - margin, box[2:] + margin]).clip(0, photo.size * 2).round().tolist()
    )
    return photo.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _jpeg(image: Image.Image, side: int) -> str:
    scale = side / max(image.size)
    image.resize([max(round(each * scale), 1) for each in image.size], reducing_gap=2).save(
        file := io.BytesIO(), "JPEG", quality=70
    )
    return base64.b64encode(file.getvalue()).decode()
