"""What every wrapped model has, and the one for frameworks whose detectors are simply called."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

from torch import nn

from detector_ood.core.detections import Detections
from detector_ood.core.files import StrPath
from detector_ood.core.scores import Scores
from detector_ood.core.tracing import refusal
from detector_ood.stream.glimpses import Glimpses
from detector_ood.stream.monitor import Monitor


class Scorer(Protocol):
    """All that an adapter knows of a head."""

    views: list[str]  # those that it reads
    false_alarm_rate: float
    head: Any
    monitor: Monitor

    def export_onnx(self, path: StrPath, example: Any, from_maps: bool, settings: Mapping[str, Any]) -> None: ...

    def __call__(self, batch: Sequence[Detections], glimpses: Glimpses | None = None) -> list[Scores]: ...


class Scoring:
    ood_adapter: Any
    ood_scorer: Scorer

    @property
    def false_alarm_rate(self) -> float:
        return self.ood_scorer.false_alarm_rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self.ood_scorer.false_alarm_rate = rate

    @property
    def monitor(self) -> Monitor:
        return self.ood_scorer.monitor

    def export_onnx(self, path: StrPath, example: Any = None, *, from_maps: bool = False, **settings: Any) -> None:
        """Write one graph from pixels to boxes and their fields.

        Args:
            example: What the model is called with.
            from_maps: The graph takes feature maps, boxes and logits, as it does where there is no other way.
            settings: For a YOLO, those of its NMS: `conf`, `iou` and `max_det`.
        """
        self.ood_scorer.export_onnx(path, example, from_maps, settings)

    def __prepare_scriptable__(self) -> None:
        raise refusal()


@cache
def mixed(mixin: type, base: type) -> type:
    """A framework's own class with our methods in front, under its own name. Its objects can be copied and pickled."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _blank, (mixin, base), state

    return type(base.__name__, (mixin, base), {"__reduce_ex__": reduce, "__module__": base.__module__})


def _blank(mixin: type, base: type) -> Any:
    return object.__new__(mixed(mixin, base))


def twin_of(model: Any, mixin: type, /, **attributes: Any) -> Any:
    """A second handle on the same layers, which every API of the framework takes for the model that it is."""
    twin = object.__new__(type(model)) if isinstance(model, mixin) else _blank(mixin, type(model))
    vars(twin).update(vars(model), **attributes)
    return twin


class WrappedDetector(Scoring, nn.Module):
    """Called as `detector` is. `.to`, `.half` and `.eval` reach the detector; the head stays in float32."""

    def __init__(self, adapter: Any, scorer: Scorer) -> None:
        super().__init__()
        self.detector = adapter.detector
        self.ood_adapter, self.ood_scorer = adapter, scorer
        self.training = adapter.detector.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.ood_adapter.scored(self.ood_scorer, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The detector's attributes, such as `config`, `names` and `stride`, are the wrapper's too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "detector":
                raise
            return getattr(self.detector, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Setting one of them, such as `score_thresh`, sets the detector's."""
        if (
            name not in vars(self)
            and not name.startswith("_")
            and hasattr(vars(self).get("_modules", {}).get("detector"), name)
        ):
            setattr(self.detector, name, value)
        else:
            super().__setattr__(name, value)
