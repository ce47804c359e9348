"""A head that has been checked against a detector, ready to score its boxes."""

from collections.abc import Sequence
from typing import Any

import torch

from detector_ood.capture.adapter import Adapter
from detector_ood.capture.detections import Detections, views_of
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.fingerprint import fingerprint
from detector_ood.errors import OODError, listing
from detector_ood.head.head import OODHead
from detector_ood.head.scores import Scores


class Scorer:
    def __init__(self, adapter: Adapter, head: OODHead, false_alarm_rate: float) -> None:
        head.check_rate(false_alarm_rate)
        if head.info.detector:
            head.check_detector(fingerprint(adapter.weights()))
        self.head, self.false_alarm_rate, self.views = head, false_alarm_rate, list(head.info.view_sizes)
        if missing := [name for name in self.views if name not in (*adapter.views, "size", "encoder")]:
            raise OODError(f"The flow uses the view {listing(missing)}, which this detector lacks. Fit one for it.")
        self.encoder = Encoder(head.info.recipe.encoder) if "encoder" in self.views else None
        head.prepare()

    def __call__(self, batch: Sequence[Detections]) -> list[Scores]:
        """Each image's scores, from one pass over all boxes."""
        views = views_of(batch, self.views, self.encoder)
        scores = self.head(views, torch.cat([each.labels for each in batch]), self.false_alarm_rate)
        return scores.split([len(each) for each in batch])

    def call(self, adapter: Adapter, /, *args: Any, **kwargs: Any) -> Any:
        """The detector's output for these arguments, with the three fields."""
        adapter.check_eval_mode()
        output, found = adapter.run(self.views, *args, **kwargs)
        return adapter.attach(output, self(found))
