"""The fields, carried through Hugging Face's post-processing and its pipeline."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from detector_ood.capture.lookups import LOST
from detector_ood.capture.trace import Trace
from detector_ood.capture.wrapped import Scoring, WrappedDetector
from detector_ood.core.errors import OODError
from detector_ood.core.scores import ALL_FIELDS, VIEWS_FIELD, map_fields, rows_of


class WrappedTransformer(WrappedDetector):
    def post_process_object_detection(self, outputs: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """What the image processor's method of this name gives, with each kept box's fields."""
        if not isinstance(outputs, Mapping) or "is_ood" not in outputs:
            raise OODError("`post_process_object_detection` needs the output of the wrapped model, not a tuple.")
        fields, trace = {name: outputs[name] for name in ALL_FIELDS if name in outputs}, Trace()
        trace.mark(outputs["logits"])
        with trace:
            results = self.ood_adapter.processor.post_process_object_detection(outputs, *args, **kwargs)
        queries, width = outputs["logits"].shape[1:]
        for image, kept in enumerate(results):
            if ((origins := trace.origins(kept["scores"])) == LOST).any():
                raise OODError("The image processor makes new scores, so its boxes cannot be traced to their queries.")
            own, rows = map_fields(partial(rows_of, rows=image), fields), torch.from_numpy(origins // width % queries)
            kept |= map_fields(partial(rows_of, rows=rows), own)
        return results


class ScoredPipeline(Scoring):
    model: WrappedTransformer

    def _forward(self, inputs: Any) -> Any:
        """The pipeline takes a batch apart entry by entry, and cannot do so with a dictionary."""
        outputs = super()._forward(inputs)  # type: ignore[misc]
        views = {f"{VIEWS_FIELD}.{name}": each for name, each in outputs.get(VIEWS_FIELD, {}).items()}
        return type(outputs)({name: each for name, each in outputs.items() if name != VIEWS_FIELD} | views)

    def postprocess(self, outputs: Any, threshold: float = 0.5) -> list[dict[str, Any]]:
        if views := {name.partition(".")[2]: each for name, each in outputs.items() if name.startswith(VIEWS_FIELD)}:
            outputs[VIEWS_FIELD] = views
        boxes = super().postprocess(outputs, threshold)  # type: ignore[misc]
        [kept] = self.model.post_process_object_detection(outputs, threshold, outputs["target_size"])
        fields = map_fields(lambda values: values.tolist(), {name: kept[name] for name in ALL_FIELDS if name in kept})
        return [box | map_fields(partial(rows_of, rows=row), fields) for row, box in enumerate(boxes)]
