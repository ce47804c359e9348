"""`wrap_with_ood`, and the flows that ship with the package."""

from pathlib import Path
from typing import Any

from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.capture.fingerprint import fingerprint
from detector_ood.errors import OODError, listing
from detector_ood.files import StrPath
from detector_ood.head.head import DEFAULT_RATE, OODHead
from detector_ood.wrapping.scorer import Scorer

SHIPPED = Path(__file__).with_name("shipped")


def wrap_with_ood(
    detector: Any, flow_ckpt: StrPath | OODHead | None = None, false_alarm_rate: float = DEFAULT_RATE
) -> Any:
    """A model that is called as `detector` is, and adds `ood_log_likelihood`, `ood_p_value` and `is_ood` to each box.

    Args:
        detector: It shares its weights with the result, and is itself left as it was.
        flow_ckpt: A checkpoint or a head. Not needed where a flow for these weights ships with the package.
        false_alarm_rate: The share of familiar boxes that may be flagged.
    """
    adapter = adapter_for(detector)
    return adapter.wrap(Scorer(adapter, head_for(adapter, flow_ckpt), false_alarm_rate))


def head_for(adapter: Adapter, flow_ckpt: StrPath | OODHead | None) -> OODHead:
    if flow_ckpt is not None:
        return flow_ckpt if isinstance(flow_ckpt, OODHead) else OODHead.load(flow_ckpt)
    weights, paths = fingerprint(adapter.weights()), sorted(SHIPPED.glob("*.safetensors"))
    for head in map(OODHead.load, paths):
        if head.info.detector and not head.info.detector.difference(weights):
            return head
    raise OODError(
        f"No flow for this detector's weights ships with the package, only for {listing(p.stem for p in paths)}. "
        "Fit one with `fit_ood` or `detector-ood fit`, and pass it."
    )
