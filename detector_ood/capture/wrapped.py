"""The wrapped detector, for frameworks whose detectors are simply called."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

from detector_ood.core.detections import Detections
from detector_ood.core.scores import Scores


class Scorer(Protocol):
    """All that an adapter knows of a head."""

    views: list[str]  # those that it reads

    def __call__(self, batch: Sequence[Detections]) -> list[Scores]: ...


class WrappedDetector(nn.Module):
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
