"""A head that has been checked against a detector, ready to score its boxes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detector_ood.api.export import model_graph
from detector_ood.api.head import OODHead
from detector_ood.capture.adapter import Adapter
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.views import views_of
from detector_ood.core.detections import Detections
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.outputs import GRAPH
from detector_ood.core.scores import Scores
from detector_ood.core.views import Source, from_source, needs_encoder
from detector_ood.stream.glimpses import Glimpses
from detector_ood.stream.monitor import Monitor

SHIPPED = Path(__file__).with_name("shipped")


class HeadScorer:
    """`head` may be a checkpoint's path, or None for the head that ships for the detector's weights.

    With `weights_follow`, the detector's weights are still to be loaded, and are first checked at its first call.
    """

    def __init__(
        self,
        adapter: Adapter,
        head: OODHead | StrPath | None,
        false_alarm_rate: float,
        return_views: Collection[str] = (),
        weights_follow: bool = False,
    ) -> None:
        self.head = shipped_head(adapter) if head is None else head if isinstance(head, OODHead) else OODHead.load(head)
        self.adapter, self.false_alarm_rate = adapter, false_alarm_rate
        self._stamp: list[int] | None = None
        if not weights_follow:
            self._check_weights()
        adapter.serve(self.head.provenance)
        spec, sizes = self.head.provenance.encoder, self.head.info.view_sizes
        self._returned = [return_views] if isinstance(return_views, str) else list(return_views)
        at_hand = [name for name in adapter.all_views if spec or not needs_encoder([name])]
        if missing := [name for name in self._returned if name not in at_hand]:
            raise OODError(f"There is no view {listing(missing)} to return. This model has {listing(at_hand)}.")
        # A head of format 1 may have been given a lone stage twice.
        self._repeats_stage = adapter.has_one_stage and sizes.get("mid") == sizes.get("backbone", 0)
        self._read = [name for name in sizes if not (name == "mid" and self._repeats_stage)]
        if missing := [name for name in self._read if name not in at_hand]:
            raise OODError(f"The head uses the view {listing(missing)}, which this detector lacks. Fit one for it.")
        self.views = list(dict.fromkeys([*self._read, *self._returned]))
        self.encoder = Encoder(spec) if spec else None
        self.monitor = Monitor(self.head)

    @property
    def false_alarm_rate(self) -> float:
        return self._rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self.head.score.calibration.check_rate(rate)
        self._rate = rate

    def export_onnx(self, path: StrPath, example: Any, from_maps: bool, settings: Mapping[str, Any]) -> None:
        GRAPH.check(path)
        self._check_weights()
        aliases = {name: name for name in self._read} | ({"mid": "backbone"} if self._repeats_stage else {})
        GRAPH.write(path, model_graph(self.adapter, self.head, self._rate, aliases, example, from_maps, settings))

    def _check_weights(self) -> None:
        if self.head.info.detector and self.adapter.weights_stamp() != self._stamp:
            self.head.provenance.check_weights(fingerprint(self.adapter.weights()))
            self._stamp = self.adapter.weights_stamp()

    def __call__(self, batch: Sequence[Detections], glimpses: Glimpses | None = None) -> list[Scores]:
        """Each image's scores, from one pass over all boxes."""
        self._check_weights()
        strong = [each.scores >= self.head.info.min_confidence for each in batch]
        if (judged := torch.cat(strong)).all():
            scores = self._scores(batch, glimpses, judged)
        else:
            scores = self._scores(
                [each[rows] for each, rows in zip(batch, strong, strict=True)], glimpses, judged
            ).among(judged)
        if self._returned:
            scores = replace(scores, views=views_of(batch, self._returned, self.encoder))
        self.monitor.observe(batch, images := scores.split([len(each) for each in batch]))
        return images

    def _scores(self, batch: Sequence[Detections], glimpses: Glimpses | None, judged: torch.Tensor) -> Scores:
        labels = torch.cat([each.labels for each in batch])
        views = views_of(batch, self._read, self.encoder, cropped=torch.zeros(len(labels), dtype=torch.bool))
        if self._repeats_stage:
            views["mid"] = views["backbone"]
        for name in from_source(Source.PICTURE, self._read):

            def look(wanted: torch.Tensor, name: str = name) -> torch.Tensor:
                return views_of(batch, [name], self.encoder, wanted)[name]

            in_doubt = self.head.in_doubt(views, labels)
            views[name] = look(in_doubt) if glimpses is None else glimpses.view(judged, in_doubt, look)
        return self.head(views, labels, self._rate)


def shipped_head(adapter: Adapter) -> OODHead:
    weights, paths = fingerprint(adapter.weights()), sorted(SHIPPED.glob("*.safetensors"))
    for head in map(OODHead.load, paths):
        if head.provenance.has_weights(weights):
            return head
    raise OODError(
        f"No head for this detector's weights ships with the package, only for {listing(p.stem for p in paths)}. "
        "Fit one with `fit_ood` or `detector-ood fit`, and pass it."
    )
