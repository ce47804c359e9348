"""`discover`: what is new in some photos."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from detector_ood.api.extraction import Extraction, Wanted
from detector_ood.api.head import OODHead
from detector_ood.api.looks import CHOICES, looks_of
from detector_ood.api.sources import are_records
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.outputs import PAGE, PICTURE
from detector_ood.core.views import Source, from_source
from detector_ood.data.video import read_picture
from detector_ood.discovery.coco import write_groups
from detector_ood.discovery.groups import Group, group_boxes, mostly_called
from detector_ood.records.records import Records
from detector_ood.reports.pictures import as_jpeg
from detector_ood.reports.review import MAX_SHOWN, review_page


class Groups(list[Group]):
    """The most notable first. Their rows index `records`."""

    def __init__(
        self, groups: Sequence[Group], records: Records, views: list[str], picture: Callable[[int], Image]
    ) -> None:
        super().__init__(groups)
        self.records, self._views, self._picture = records, views, picture

    def __repr__(self) -> str:
        return "\n".join(f"{number:3}. {group}" for number, group in enumerate(self, 1)) or "No box is flagged."

    def save_page(self, path: StrPath, max_boxes: int = MAX_SHOWN) -> None:
        """One HTML file, on which a person marks groups and boxes, and saves the answers that `teach` takes."""
        PAGE.check(path)
        PAGE.write(path, review_page(self, self.records, self._views, self._picture, max_boxes))

    def save_coco(self, path: StrPath) -> Path:
        """For CVAT, Label Studio and FiftyOne. Returns the folder that its file names start from."""

        def save_still(image: int, file: Path) -> None:
            PICTURE.write(file, as_jpeg(self._picture(image)))

        return write_groups(Path(path), self, self.records, save_still)


def discover(
    source: Any,
    head: OODHead | StrPath,
    detector: Any = None,
    *,
    false_alarm_rate: float = DEFAULT_RATE,
    second_network: str = "auto",
    out: StrPath | None = None,
    batch_size: int = 1,
) -> Groups:
    """The boxes that the head flags, grouped by their looks.

    Args:
        source: `Records` or their folder; or, with `detector`, photos, a video or any other data that `fit_ood` takes.
        second_network: "words" or "encoder" groups more purely, and "words" also names the groups. "auto" takes
            whichever the records or the head have, or is already downloaded, and "none" does without.
        out: A folder in which the detector's records are kept, so that a run that was cut short goes on.
    """
    if second_network not in CHOICES:
        raise OODError(f"There is no second network {second_network!r}. Choose from {listing(CHOICES)}.")
    head = head if isinstance(head, OODHead) else OODHead.load(head)
    head.score.calibration.check_rate(false_alarm_rate)
    views = list(head.info.view_sizes)
    if are_records(source):
        records = (
            source if isinstance(source, Records) else Records.load(source, [*views, *from_source(Source.PICTURE)])
        )
        picture: Callable[[int], Image] = lambda image: read_picture(records.image_paths[image])  # noqa: E731
    elif detector is None:
        raise OODError(
            "Give records, or photos or a video together with the detector: `discover(photos, head, detector)`."
        )
    else:
        adapter, names = adapter_for(detector), head.info.class_names if head.info.detector else None
        head.provenance.check_weights(fingerprint(adapter.weights()))
        wanted = Wanted(names, views, head.provenance.encoder, head.info.min_confidence, 0, unfamiliar=True)
        extraction = Extraction.plan(adapter, source, None, wanted)
        records, picture = (
            Records.read(extraction.run(out, batch_size)),
            lambda image: extraction.dataset[image].picture(),
        )
        records = replace(
            records, image_paths=[str(each.image_path) for each in extraction.dataset]
        )  # they may have moved
    head.provenance.check_alike(records.provenance("the records"), any_preparation=True)
    head.provenance.note_preparation(records.detector.preparation, "the records")
    scores = head(records.views, records.labels, false_alarm_rate)
    flagged = scores.is_ood.numpy()
    flagged &= (records.scores >= head.info.min_confidence) & np.all(records.boxes[:, 2:] > records.boxes[:, :2], 1)
    known = []
    for name in head.info.taught_names:
        if len(rows := np.flatnonzero(flagged & (scores.looks_like == name))):
            known.append(
                Group(rows, rows[(-records.scores[rows]).argsort()], name, mostly_called(records, rows), is_taught=True)
            )
            flagged[rows] = False
    groups = group_boxes(
        records, flagged, partial(looks_of, records, head=head, picture=picture, choice=second_network)
    )
    return Groups(groups + known, records, head.score.teachable_views(views), picture)
