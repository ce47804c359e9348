"""A config's own data loader as a `Dataset`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config
from mmengine.registry import DefaultScope

from detector_ood.core.errors import OODError
from detector_ood.data import Dataset
from detector_ood.data.dataset import Annotation, DatasetBuilder


def annotations_of(instances: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> list[Annotation]:
    return [
        Annotation(f"instance {number}", classes[each["bbox_label"]], each["bbox"], crowd=bool(each.get("ignore_flag")))
        for number, each in enumerate(instances, 1)
    ]


def dataset_of(data: Any, split: str | None) -> Dataset | None:
    """The images and boxes of a config, a config file, a data loader or a data set. None for anything else.

    Images then go through the test pipeline, as they will in use, not through training's augmentations.
    """
    if isinstance(data, str | Path) and str(data).endswith(".py"):
        data = Config.fromfile(data)
    scope = "mmdet"
    if isinstance(data, Config):
        scope = data.get("default_scope") or scope
        key = f"{split or 'test'}_dataloader"
        if not data.get(key):
            raise OODError(f"The config has no `{key}`. Choose the split train, val or test.")
        data = data[key]
    if isinstance(data, Mapping):
        with DefaultScope.overwrite_default_scope(scope):
            data = DATASETS.build(data.get("dataset", data))
    while hasattr(data, "dataset"):  # loaders, and wrappers that repeat or mix images
        data = data.dataset
    if not hasattr(data, "get_data_info"):
        return None
    builder, classes = DatasetBuilder(), data.metainfo["classes"]
    builder.declare(classes)
    for index in range(len(data)):
        info = data.get_data_info(index)
        image = Path(info["img_path"]).absolute()
        builder.add(image, image, annotations_of(info.get("instances", ()), classes))
    return builder.build()
