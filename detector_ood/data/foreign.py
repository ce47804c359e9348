"""Label files in formats that we do not read. Passed over, they would turn labelled data into photos without labels."""

import re
from collections.abc import Sequence
from pathlib import Path

from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB

_TEXT = {".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".odgt", ".geojson", ".yaml", ".yml"}
_BINARY = {".parquet", ".arrow", ".mat", ".pkl", ".npy", ".npz", ".h5", ".tfrecord", ".record", ".xlsx"}
_LABEL_WORDS = re.compile(r"label|anno[ts]|bbox|boxes|ground.?truth|(?<![a-z])(gt|anns?)(?![a-z])", re.IGNORECASE)
_BOXES = re.compile(
    rb"box|x_?min|\bx1\b|points|polygon|region|coordinates|rect|(?:[\s,;]+\d+(?:\.\d+)?){4}", re.IGNORECASE
)


def refuse_foreign_labels(root: Path, files: Sequence[Path], images: Sequence[Path]) -> None:
    stems = {image.stem for image in images}
    for file in files:
        if file.suffix.lower() in _TEXT | _BINARY and _holds_labels(root, file, stems):
            raise OODError(
                f"{root} has label files, such as {str(file.relative_to(root))!r}, that cannot be read on their own. "
                "For YOLO labels, add a `classes.txt` or open the `data.yaml`. Export other formats as COCO, Pascal "
                "VOC or YOLO. To go without labels, give a folder or a list that holds only the images."
            )


def _holds_labels(root: Path, file: Path, stems: set[str]) -> bool:
    """By its name or its folder's, or because it has boxes for one of the images."""
    suffix, name = file.suffix.lower(), re.sub("(?i)unlabel", "", str(file.relative_to(root)))
    if _LABEL_WORDS.search(name) or suffix in (".tfrecord", ".record", ".parquet"):
        return True
    if suffix in _BINARY:
        return False
    with file.open("rb") as opened:
        start = opened.read(MIB).replace(b"\0", b"")
    if file.stem in stems:
        return True
    words = re.split(r"""[\s"',;:/\\]+""", start.decode(errors="replace"))
    names_an_image = any(
        word.rpartition(".")[0] in stems or (word in stems and len(word) > 5)
        for word in words
        if not re.fullmatch(r"\d*\.\d+", word)
    )
    return names_an_image and b"ood_p_value" not in start and bool(_BOXES.search(start))
