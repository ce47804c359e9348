"""The one entry that turns scoring on in a config."""

from pathlib import Path
from typing import Any

from mmdet.apis import init_detector
from mmdet.registry import MODELS
from mmengine import Config

from detector_ood.api.head import OODHead
from detector_ood.api.scorer import HeadScorer
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath
from detector_ood_adapters.mmdet.adapter import MMDetAdapter, ScoredPredict


class _LateScorer:
    """A config is built before its weights are loaded, so they are checked at the first prediction."""

    def __init__(self, adapter: MMDetAdapter, head: OODHead, rate: float) -> None:
        self.adapter, self.head, self.rate = adapter, head, rate
        self.scorer: HeadScorer | None = None
        self.versions: list[int] = []

    def __call__(self) -> HeadScorer:
        # Loading other weights, or training, counts up the version of each tensor that it changes.
        versions = [layer.weight._version for layer in self.adapter.classifiers if not layer.weight.is_inference()]
        if self.scorer is None or versions != self.versions:
            self.scorer, self.versions = HeadScorer(self.adapter, self.head, self.rate), versions
        return self.scorer


def with_ood(detector: Any, flow: StrPath, false_alarm_rate: float = DEFAULT_RATE, **config: Any) -> Any:
    """Build the detector of type `detector` from `config`, with scoring in its `predict`.

    Its class and its `state_dict` stay as they are, so existing weights load.
    """
    model = MODELS.build({**config, "type": detector})
    adapter = MMDetAdapter(model)
    model.predict = ScoredPredict(adapter, _LateScorer(adapter, OODHead.load(flow), false_alarm_rate))
    return model


def from_config(config: StrPath, checkpoint: StrPath) -> Any:
    """`init_detector` on the CPU, without the `with_ood` entry: its head may be the one about to be fitted."""
    if not Path(checkpoint).is_file():
        raise OODError(f"The weights {checkpoint} do not exist. Name the detector as `config.py:checkpoint.pth`.")
    settings = Config.fromfile(config)
    if "flow" in settings.model:
        settings.model.type = settings.model.pop("detector")
        del settings.model["flow"]
        settings.model.pop("false_alarm_rate", None)
    return init_detector(settings, str(checkpoint), device="cpu", palette="random")
