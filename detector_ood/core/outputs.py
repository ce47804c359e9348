"""The kinds of file that this library writes. An output replaces only an earlier one of its own kind."""

from pathlib import Path
from typing import NamedTuple

from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB, StrPath, check_writable, write_whole

MAKER = "detector-ood"


class Kind(NamedTuple):
    name: str
    marks: tuple[bytes, ...]  # all of them stand near the start or the end of such a file

    def recognises(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(MIB)
            file.seek(max(path.stat().st_size - MIB, len(start)))
            ends = start + file.read()
        return all(mark in ends for mark in self.marks)

    def check(self, location: StrPath) -> None:
        """Call it before the work, so that a slip costs nothing."""
        path = Path(location)
        check_writable(path)
        if path.exists() and not (path.is_file() and (not path.stat().st_size or self.recognises(path))):
            raise OODError(
                f"{path} exists and is not {self.name} that {MAKER} wrote, so it would be lost. "
                "Choose another path, or delete it."
            )

    def write(self, path: StrPath, content: bytes | str) -> None:
        self.check(path)
        write_whole(path, content)


HEAD = Kind("a head", (b'"detector_ood":"{',))
GRAPH = Kind("an ONNX file", (b"\n\x10false_alarm_rate\x12",))  # a key of its metadata
FIGURES = Kind("a table of figures", (b'"image_count"', b'"false_alarm_rate"', b'"methods"'))
REPORT = Kind("a report", (b"<title>Open-set evaluation",))
PREDICTIONS = Kind("a list of predictions", (b'"image": ', b'"picture": ', b'"boxes": '))
PICTURE = Kind("a picture", (f"Drawn by {MAKER}".encode(),))
TOY_FIGURES = Kind("a table of the toy densities", (b'"moons": [', b'"rings": [', b'"circle": ['))
ABLATION = Kind("an ablation", (b'"AUROC": ', b'"Size, kB": '))
GROUPS = Kind("a file of groups", (f"Groups of flagged boxes, by {MAKER}".encode(), b'"image_root": '))
PAGE = Kind("a review page", (f'<meta name="generator" content="{MAKER} review">'.encode(),))
TRACKS = Kind("a list of tracks", (b'{"track": ', b'"first_flagged_frame": '))
