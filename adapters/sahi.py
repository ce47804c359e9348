"""SAHI's detection models. Slicing, shifting and merging stay SAHI's."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sahi.predict import get_sliced_prediction
from torch import Tensor

from detector_ood.capture import Adapter, Detections
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.wrapped import Scorer, Scoring, twin_of
from detector_ood.core.errors import OODError
from detector_ood.core.scores import Scores, map_fields, rows_of


def sahi_adapter(model: Any) -> Adapter:
    """That of the detector inside, except that wrapping gives a SAHI model again."""
    inner = adapter_for(model.model)
    outer = copy.copy(inner)
    vars(outer)["wrap"] = partial(_wrapped, model, inner)
    return outer


def _wrapped(model: Any, adapter: Adapter, scorer: Scorer) -> Any:
    listener = _Listener(scorer)
    inner = adapter.wrap(listener)  # type: ignore[arg-type]
    return twin_of(model, _ScoredModel, model=inner, ood_adapter=adapter, ood_scorer=scorer, ood_heard=listener.heard)


class _Listener:
    """A scorer that also keeps what it said, since SAHI drops every field that it does not know."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.views = scorer, scorer.views
        self.heard: list[tuple[Tensor, Tensor, Tensor, Scores]] = []

    def __call__(self, batch: Sequence[Detections]) -> list[Scores]:
        scores = self.scorer(batch)
        self.heard += [(each.boxes, each.scores, each.labels, own) for each, own in zip(batch, scores, strict=True)]
        return scores


class _Confidence(float):
    """SAHI builds a box anew when it shifts or merges it, but hands on its strongest part's confidence as it is."""

    fields: dict[str, Any]


class _ScoredModel(Scoring):
    ood_heard: list[tuple[Tensor, Tensor, Tensor, Scores]]
    _object_prediction_list_per_image: list[list[Any]]

    def _create_object_prediction_list_from_original_predictions(self, *args: Any, **kwargs: Any) -> None:
        super()._create_object_prediction_list_from_original_predictions(*args, **kwargs)  # type: ignore[misc]
        images = self._object_prediction_list_per_image
        heard, self.ood_heard[:] = self.ood_heard[-len(images) :], []
        for predictions, (boxes, confidences, labels, scores) in zip(images, heard, strict=True):
            fields = map_fields(lambda values: values.tolist(), scores.fields())
            for each in predictions:
                same = ((confidences - float(each.score.value)).abs() < 1e-6) & (labels == each.category.id)
                if not same.any():
                    raise OODError(f"SAHI's {type(self).__name__} is not supported: it changes the detector's scores.")
                distances = (boxes - boxes.new_tensor(each.bbox.to_xyxy())).abs().sum(1)
                row = int(torch.where(same, distances, torch.inf).argmin())
                each.score.value = _Confidence(each.score.value)
                each.score.value.fields = map_fields(partial(rows_of, rows=row), fields)

    def get_sliced_prediction(self, image: Any, **options: Any) -> Any:
        """SAHI's function of this name. Each merged box gets the fields of its most confident part."""
        result = get_sliced_prediction(image, self, **options)
        for each in result.object_prediction_list:
            vars(each).update(each.score.value.fields)
        return result
