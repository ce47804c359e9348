"""What an evaluation found."""

from dataclasses import dataclass

import msgspec

from detector_ood.core.scores import Scores
from detector_ood.evaluation.summary import MethodFigures, Run
from detector_ood.records.records import Records


@dataclass(frozen=True, repr=False)
class Results:
    methods: dict[str, MethodFigures]
    counts: dict[str, int]  # of all detections, by outcome
    false_alarm_rate: float
    test: Records  # the correct and the unknown boxes
    runs: dict[str, Run]  # each method's first seed
    scores: Scores | None  # of the first method that is a head

    def __getitem__(self, method: str) -> MethodFigures:
        return self.methods[method]

    def to_json(self) -> bytes:
        content = {
            "image_count": len(self.test.image_ids),
            "boxes": self.counts,
            "false_alarm_rate": self.false_alarm_rate,
        }
        return msgspec.json.format(msgspec.json.encode(content | {"methods": self.methods}))
