"""The wrapped detector, for frameworks whose detectors are simply called."""

from typing import Any

from torch import nn

from detector_ood.capture.adapter import Adapter
from detector_ood.wrapping.scorer import Scorer


class WrappedDetector(nn.Module):
    """Called as `detector` is. `.to`, `.half` and `.eval` reach the detector; the flow stays in float32."""

    def __init__(self, adapter: Adapter, scorer: Scorer) -> None:
        super().__init__()
        self.detector = adapter.detector
        self.ood_adapter, self.ood_scorer = adapter, scorer
        self.training = adapter.detector.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.ood_scorer.call(self.ood_adapter, *args, **kwargs)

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
