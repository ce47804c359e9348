"""What a checkpoint says about itself."""

from msgspec import Struct

from detector_ood.recipe import Recipe
from detector_ood.records.records import DetectorInfo

FORMAT_VERSION = 1


class HeadInfo(Struct, frozen=True):
    recipe: Recipe
    class_names: list[str]  # by label
    boxes_per_class: list[int]
    image_count: int
    view_sizes: dict[str, int]
    detector: DetectorInfo | None  # None for a head fitted on bare tensors
    format_version: int = FORMAT_VERSION
