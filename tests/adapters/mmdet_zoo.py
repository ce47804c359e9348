"""MMDetection's shipped configs, with random weights and small enough to run quickly."""

import warnings
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmdet.apis import init_detector
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.dataset import Compose
from torch import nn

from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import Case

CONFIGS = Path(mmdet.__file__).parent / ".mim/configs"
PIPELINE = [
    {"type": "LoadImageFromFile"},
    {"type": "Resize", "scale": (192, 128), "keep_ratio": True},
    {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")},
]


def shrink(node, classes):
    """Nothing is downloaded, and few boxes are kept."""
    if isinstance(node, dict):
        limits = {"max_per_img": 12, "nms_pre": 100, "num_queries": 30, "num_encoder_layers": 1}
        node.update({key: limit for key, limit in limits.items() if node.get(key)})
        node.update({key: None for key in ("init_cfg", "pretrained") if key in node})
        if classes and "num_classes" in node:
            node["num_classes"] = classes
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        shrink(child, classes)


def small_config(path, classes=3):
    config = Config.fromfile(CONFIGS / path)
    shrink(config.model, classes)
    config.model.setdefault("data_preprocessor", {"type": "DetDataPreprocessor"}).update(
        pad_size_divisor=320 if "ssd" in path else 32
    )
    config.test_dataloader = {
        **(config.get("test_dataloader") or {}),
        "dataset": {"type": "CocoDataset", "pipeline": PIPELINE},
    }
    return config


def initialised(config):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = init_detector(config, device="cpu", palette="random")
    if hasattr(model, "level_embed"):
        nn.init.normal_(model.level_embed)  # it is left uninitialised
    if getattr(model, "bbox_head", None) and not hasattr(model.bbox_head, "loss_cls"):
        model.bbox_head.loss_cls = None  # MMDetection 3.3's SSD cannot predict without it
    if hasattr(getattr(model, "rpn_head", None), "init_proposal_bboxes"):
        model.rpn_head.init_weights()  # random proposals would have negative sizes
    model.dataset_meta = {"classes": ["cat", "dog", "newt"]}
    return model


def batch(images):
    pipeline = Compose(
        [{"type": "mmdet.LoadImageFromNDArray"}, *({**step, "type": f"mmdet.{step['type']}"} for step in PIPELINE[1:])]
    )
    packed = [pipeline({"img": np.array(image)[..., ::-1].copy(), "img_id": 0}) for image in images]
    return {key: [each[key] for each in packed] for key in packed[0]}


def as_dicts(samples: list[DetDataSample]):
    names = {
        "bboxes": "boxes",
        "scores": "scores",
        "labels": "labels",
        "masks": "masks",
        **{each: each for each in FIELDS},
    }
    return [{names[key]: value for key, value in each.pred_instances.items() if key in names} for each in samples]


class MMDet(Case):
    def __init__(self, name, layers, softmax=False, exact=True):
        super().__init__(name)
        self.layer_names, self.reproduces_confidence, self.always_has_boxes = (
            layers,
            exact,
            "detr" in name or "dino" in name,
        )
        self.background, self.width = (3, 4) if softmax else (None, 3)

    def build(self):
        config = small_config(self.name)
        if self.name.startswith(("detr", "dino")):
            config.model.encoder.num_layers = 1
        return self.enliven(initialised(config))

    def layers(self, model):
        return [model.get_submodule(name) for name in self.layer_names]

    @torch.no_grad()
    def predict(self, model, images):
        return as_dicts(model.test_step(batch(images)))
