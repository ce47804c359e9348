"""Whatever users hand to `teach`, as answers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath, check_size
from detector_ood.core.inputs import checked_views
from detector_ood.core.names import name_key
from detector_ood.core.provenance import Provenance
from detector_ood.core.views import finite_rows
from detector_ood.discovery.answers import FINE_WORDS, UNKNOWN, is_from_page, read_coco_answers, read_page_answers
from detector_ood.fitting.examples import Answer
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records

NO_IMAGE = -1


class AnswerReader:
    def __init__(self, head: Provenance, view_sizes: Mapping[str, int]) -> None:
        self.head, self.view_sizes = head, view_sizes

    def unknown(self, boxes: Any) -> Iterator[Answer]:
        """By name, or else named after the labelled objects that they lie on."""
        if isinstance(boxes, Mapping):
            if any(torch.is_tensor(each) for each in boxes.values()):
                raise OODError("Give views together with their labels, as `(views, labels)`.")
            yield from (self.answer(each, str(name).strip() or UNKNOWN) for name, each in boxes.items())
        elif isinstance(boxes, Records):
            names = np.where(
                boxes.outcome == Outcome.UNKNOWN, np.array([*boxes.truth_names, UNKNOWN])[boxes.truth], UNKNOWN
            )
            yield from (self.answer(boxes[names == name], name) for name in dict.fromkeys(names.tolist()))
        else:
            yield self.answer(boxes, UNKNOWN)

    def answer(self, boxes: Any, name: str | None) -> Answer:
        if isinstance(boxes, Records):
            self.head.check_alike(boxes.only(self.view_sizes).provenance("the examples"), any_preparation=True)
            self.head.note_preparation(boxes.detector.preparation, "the examples")
            places = [
                _place(boxes.image_paths[image], box) for image, box in zip(boxes.image, boxes.boxes, strict=True)
            ]
            return self._checked(boxes.views, boxes.labels, boxes.image_ids[boxes.image], name, places)
        if not (isinstance(boxes, tuple) and len(boxes) == 2):
            raise OODError(f"Examples are `Records`, or `(views, labels)`; not {type(boxes).__name__}.")
        count = len(boxes[1])
        return self._checked(boxes[0], boxes[1], [NO_IMAGE] * count, name, [f"row {row}" for row in range(count)])

    def file(self, location: StrPath, records: Records | None) -> Iterator[Answer]:
        check_size(path := Path(location), 2**31)
        if not is_from_page(path):
            if records is None:
                raise OODError(
                    f"{path} was not saved by the review page. For a COCO file, also give the records (--records)."
                )
            unknown, fine = read_coco_answers(path, records)
            yield from self.unknown({name: records[np.array(rows)] for name, rows in unknown.items()})
            yield self.answer(records[np.array(fine, dtype=int)], None)
            return
        content, by_name = read_page_answers(path), defaultdict(list)
        self.head.check_alike(Provenance(f"the answers in {path}", content.detector), any_preparation=True)
        for each in content.boxes:
            by_name[
                None
                if each.unknown is None or name_key(each.unknown) in FINE_WORDS
                else each.unknown.strip() or UNKNOWN
            ].append(each)
        for name, boxes in by_name.items():
            labels, images = [each.label for each in boxes], [int(each.image_id) % 2**63 for each in boxes]
            yield self._checked(
                content.views(boxes), labels, images, name, [_place(each.image, each.box) for each in boxes]
            )

    def _checked(self, views: Any, labels: Any, images: Any, name: str | None, places: list[str]) -> Answer:
        views, labels = checked_views(views, labels, self.view_sizes)
        if not (finite := finite_rows(views)).all():
            raise OODError(f"{places[int(finite.int().argmin())]} has views that are not finite. Leave it out.")
        return Answer(Boxes(views, labels, torch.as_tensor(images, dtype=torch.long)), name, places)


def _place(image: str, box: Any) -> str:
    return f"{Path(image).name} at {[round(float(each)) for each in box]}"
