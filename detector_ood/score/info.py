"""What a checkpoint says about itself."""

from collections.abc import Sequence

from msgspec import Struct

from detector_ood.core.conditions import Usual
from detector_ood.core.defaults import MIN_CONFIDENCE
from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import LOGITS

FORMAT_VERSION = 2


class HeadInfo(Struct, frozen=True):
    recipe: Recipe
    class_names: list[str]  # by label
    boxes_per_class: list[int]
    image_count: int
    view_sizes: dict[str, int]
    detector: DetectorInfo | None  # None for a head fitted on bare tensors
    min_confidence: float = MIN_CONFIDENCE  # weaker boxes were not fitted on, and are not judged
    vocabulary: list[str] = []  # what a box can be said to look like
    taught_names: list[str] = []  # of the unknown examples
    conditions: dict[str, Usual] = {}  # of the images that it was fitted or calibrated on
    format_version: int = FORMAT_VERSION

    @property
    def label_limit(self) -> int | None:
        """A head that was fitted on bare tensors may not have seen the detector's last classes."""
        if self.detector:
            return len(self.class_names)
        return max(self.view_sizes[LOGITS], len(self.class_names)) if LOGITS in self.view_sizes else None

    def classes_outside(self, covered: Sequence[bool]) -> list[str]:
        """The names of the labels that are not covered, less the background and placeholders."""
        first = self.detector.first_class if self.detector else 0
        named = list(zip(self.class_names, covered, strict=False))[first:]
        return [name for name, inside in named if not inside and name != "N/A"]
