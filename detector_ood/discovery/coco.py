"""Groups as a COCO file that labelling tools import."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from detector_ood.core.outputs import GROUPS
from detector_ood.data.images import upright_size
from detector_ood.discovery.answers import FINE, UNKNOWN, still_name
from detector_ood.discovery.groups import Group
from detector_ood.records.records import Records


def write_groups(
    path: Path, groups: Sequence[Group], records: Records, save_still: Callable[[int, Path], None]
) -> Path:
    """Each object once, with its group as its category. Returns the folder that the file names start from."""
    GROUPS.check(path)
    used = sorted({int(records.image[row]) for group in groups for row in group.objects})
    files = {image: path.absolute().parent / still_name(records.image_paths[image]) for image in used}
    for image, file in files.items():
        if still_name(records.image_paths[image]) != records.image_paths[image]:
            save_still(image, file)
    root = Path(os.path.commonpath([file.parent for file in files.values()] or [path.absolute().parent]))
    images = [
        {"id": image + 1, "file_name": file.relative_to(root).as_posix()}
        | dict(zip(("width", "height"), upright_size(file), strict=False))
        for image, file in files.items()
    ]
    titles = (f"group {number}" + f" ({group.name}?)" * group.has_name for number, group in enumerate(groups, 1))
    categories = [
        {"id": number, "name": name, "supercategory": ""} for number, name in enumerate([*titles, UNKNOWN, FINE], 1)
    ]
    annotations = []
    for number, group in enumerate(groups, 1):
        for row in group.objects.tolist():
            x0, y0, x1, y1 = (round(each, 2) for each in records.boxes[row].tolist())
            size = [round(x1 - x0, 2), round(y1 - y0, 2)]
            place = {
                "image_id": int(records.image[row]) + 1,
                "bbox": [x0, y0, *size],
                "area": round(size[0] * size[1], 2),
            }
            annotations.append({"id": row + 1, "category_id": number, **place, "iscrowd": 0, "segmentation": []})
    info = {"description": GROUPS.marks[0].decode(), "image_root": str(root)}
    content = {"info": info, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
    GROUPS.write(path, json.dumps(content))
    return root
