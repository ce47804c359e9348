"""Looking into one call of a detector: hooks, the way from a kept box back to its logits, and the box's views.

This is all that an adapter needs.
"""

from detector_ood.capture.adapter import Adapter
from detector_ood.capture.capture import Capture, Tap
from detector_ood.core.detections import Detections

__all__ = ["Adapter", "Capture", "Detections", "Tap"]
