"""MMDetection 3: the adapter, the config entry `with_ood`, and the metric `OpenSetMetric`."""

from detector_ood.core.errors import require

require("mmdet")

from detector_ood_adapters.mmdet.adapter import MMDetAdapter  # noqa: E402
from detector_ood_adapters.mmdet.config import from_config, with_ood  # noqa: E402
from detector_ood_adapters.mmdet.metric import OpenSetMetric  # noqa: E402

__all__ = ["MMDetAdapter", "OpenSetMetric", "from_config", "with_ood"]
