"""What a checkpoint says about itself."""

from msgspec import Struct

from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import Recipe

FORMAT_VERSION = 2


class HeadInfo(Struct, frozen=True):
    recipe: Recipe
    class_names: list[str]  # by label
    boxes_per_class: list[int]
    image_count: int
    view_sizes: dict[str, int]
    detector: DetectorInfo | None  # None for a head fitted on bare tensors
    format_version: int = FORMAT_VERSION

    @property
    def uncovered_classes(self) -> list[str]:
        """The classes of which the fit had no box."""
        first = self.detector.first_class if self.detector else 0
        counted = list(zip(self.class_names, self.boxes_per_class, strict=True))[first:]
        return [name for name, count in counted if not count and name != "N/A"]
