"""`wrap_with_ood`."""

from collections.abc import Collection
from typing import Any

from detector_ood.api.head import OODHead
from detector_ood.api.scorer import HeadScorer
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.files import StrPath


def wrap_with_ood(
    detector: Any,
    flow_ckpt: StrPath | OODHead | None = None,
    false_alarm_rate: float = DEFAULT_RATE,
    *,
    return_views: Collection[str] = (),
) -> Any:
    """A model that is called as `detector` is, and adds `ood_log_likelihood`, `ood_p_value` and `is_ood` to each box.

    Args:
        detector: It shares its weights with the result, and is itself left as it was.
        flow_ckpt: A head, or its checkpoint. Not needed where one for these weights ships with the package.
        false_alarm_rate: The share of familiar boxes that may be flagged. It is also an attribute of the model.
        return_views: Views, such as "logits", that each box gets in a fourth field, `ood_views`.
    """
    adapter = adapter_for(detector)
    return adapter.wrap(HeadScorer(adapter, flow_ckpt, false_alarm_rate, return_views))
