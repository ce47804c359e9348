"""A head that has been checked against a detector, ready to score its boxes."""

from collections.abc import Sequence
from pathlib import Path

import torch

from detector_ood.api.head import OODHead
from detector_ood.capture.adapter import Adapter
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.views import views_of
from detector_ood.core.detections import Detections
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.scores import Scores
from detector_ood.core.views import Source, from_source

SHIPPED = Path(__file__).with_name("shipped")


class HeadScorer:
    """`head` may be a checkpoint's path, or None for the head that ships for the detector's weights."""

    def __init__(self, adapter: Adapter, head: OODHead | StrPath | None, false_alarm_rate: float) -> None:
        if head is None:
            self.head = _shipped(adapter)
        else:
            self.head = head if isinstance(head, OODHead) else OODHead.load(head)
            if self.head.info.detector:
                self.head.provenance.check_weights(fingerprint(adapter.weights()))
        self.head.score.calibration.check_rate(false_alarm_rate)
        self.false_alarm_rate, self.views = false_alarm_rate, list(self.head.info.view_sizes)
        if missing := [name for name in self.views if name not in adapter.all_views]:
            raise OODError(f"The head uses the view {listing(missing)}, which this detector lacks. Fit one for it.")
        spec = self.head.provenance.encoder
        self.encoder = Encoder(spec) if spec else None

    def __call__(self, batch: Sequence[Detections]) -> list[Scores]:
        """Each image's scores, from one pass over all boxes."""
        counts, strong = [len(each) for each in batch], [each.scores >= self.head.info.min_confidence for each in batch]
        judged = torch.cat(strong)
        if some_are_weak := not judged.all():
            batch = [each[rows] for each, rows in zip(batch, strong, strict=True)]
        labels = torch.cat([each.labels for each in batch])
        views = views_of(batch, self.views, self.encoder, cropped=torch.zeros(len(labels), dtype=torch.bool))
        if self.encoder:
            views |= views_of(
                batch, from_source(Source.PICTURE, self.views), self.encoder, self.head.in_doubt(views, labels)
            )
        scores = self.head(views, labels, self.false_alarm_rate)
        return (scores.among(judged) if some_are_weak else scores).split(counts)


def _shipped(adapter: Adapter) -> OODHead:
    weights, paths = fingerprint(adapter.weights()), sorted(SHIPPED.glob("*.safetensors"))
    for head in map(OODHead.load, paths):
        if head.provenance.has_weights(weights):
            return head
    raise OODError(
        f"No head for this detector's weights ships with the package, only for {listing(p.stem for p in paths)}. "
        "Fit one with `fit_ood` or `detector-ood fit`, and pass it."
    )
