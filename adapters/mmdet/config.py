"""The one entry that turns scoring on in a config."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from mmdet.apis import init_detector
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.runner import CheckpointLoader

from detector_ood.api.scorer import HeadScorer
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath
from detector_ood_adapters.mmdet.adapter import MMDetAdapter
from detector_ood_adapters.mmengine_files import read_weights

_READ = "already-read://"


def with_ood(
    detector: Any,
    flow: StrPath,
    false_alarm_rate: float = DEFAULT_RATE,
    return_views: Collection[str] = (),
    **config: Any,
) -> Any:
    """Build the detector of type `detector` from `config`, with scoring in its `predict`.

    Its `state_dict` stays as it is, so existing weights load.
    """
    adapter = MMDetAdapter(MODELS.build({**config, "type": detector}))
    return adapter.wrap(HeadScorer(adapter, flow, false_alarm_rate, return_views, weights_follow=True))


def from_config(config: StrPath, checkpoint: StrPath) -> Any:
    """`init_detector` on the CPU, without the `with_ood` entry: its head may be the one about to be fitted."""
    if not Path(checkpoint).is_file():
        raise OODError(f"The weights {checkpoint} do not exist. Name the detector as `config.py:checkpoint.pth`.")
    settings = Config.fromfile(config)
    if "flow" in settings.model:
        settings.model.type = settings.model.pop("detector")
        for key in ("flow", "false_alarm_rate", "return_views"):
            settings.model.pop(key, None)
    stored = read_weights(checkpoint)
    CheckpointLoader.register_scheme(_READ, lambda *_, **__: stored, force=True)
    try:
        return init_detector(settings, f"{_READ}{checkpoint}", device="cpu", palette="random")
    finally:
        stored = {}
