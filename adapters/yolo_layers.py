"""The numbered list of layers that YOLOv7 and Ultralytics both build from a YAML file."""

from collections.abc import Sequence
from typing import Any

from detector_ood.capture import Tap


def feature_taps(model: Any, head_inputs: Sequence[int], levels_name: str = "neck") -> list[tuple[str, Tap]]:
    """The backbone's last layer, the last one before it that the neck reads, and the layers that feed the head."""
    last = len(model.yaml["backbone"]) - 1
    routed = [source for layer in model.model[last + 1 :] for source in _sources(layer) if 0 <= source < last]
    return [
        ("backbone", Tap(model.model[last])),
        ("mid", Tap(model.model[max(routed, default=last)])),
        *((levels_name, Tap(model.model[index])) for index in head_inputs),
    ]


def _sources(layer: Any) -> list[int]:
    return [layer.f] if isinstance(layer.f, int) else list(layer.f)
