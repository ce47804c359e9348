"""A torchvision Faster R-CNN for the first 15 VOC classes: `python -m benchmarks.detectors.voc_frcnn VOC_FOLDER`."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_model
from torch import Tensor
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from benchmarks.detectors.training import Example, imagenet_resnet18, in_bfloat16, train
from benchmarks.places import RUNS
from detector_ood import load_dataset
from detector_ood.data import Dataset
from detector_ood.data.openset import PROTOCOLS, open_set_split, write_coco

CLASSES = ["__background__", *PROTOCOLS["voc-os"]]
WEIGHTS = RUNS / "voc_frcnn.safetensors"
SIZE = 320


def untrained() -> FasterRCNN:
    trunk = resnet18(norm_layer=FrozenBatchNorm2d)
    return FasterRCNN(
        BackboneWithFPN(trunk, {"layer3": "0", "layer4": "1"}, [256, 512], 128),
        min_size=SIZE,
        max_size=384,
        rpn_anchor_generator=AnchorGenerator(((28, 56), (96, 150), (220, 300)), ((0.5, 1.0, 2.0),) * 3),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=200,
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 5, 1, canonical_scale=64),
        box_head=TwoMLPHead(128 * 5 * 5, 512),
        box_predictor=FastRCNNPredictor(512, len(CLASSES)),
        box_batch_size_per_image=48,
    )


def build(weights: Path = WEIGHTS) -> FasterRCNN:
    detector = untrained()
    load_model(detector, weights)
    return detector.eval()


def fit(detector: FasterRCNN, data: Dataset, weights: Path, steps: int, seed: int = 0) -> None:
    body = detector.backbone.body
    for stage in (body.conv1, body.layer1, body.layer2):
        stage.requires_grad_(False)
    for part in (detector.backbone, detector.rpn.head, detector.roi_heads.box_head):
        in_bfloat16(part)

    def loss(batch: list[Example]) -> Tensor:
        targets = [{"boxes": boxes, "labels": labels + 1} for _, boxes, labels in batch]
        return sum(detector([image for image, _, _ in batch], targets).values())

    train(detector.train(), loss, data, CLASSES[1:], weights, steps=steps, size=SIZE, learning_rate=4e-4, seed=seed)


def main(voc_folder: str) -> None:
    splits = open_set_split(load_dataset(voc_folder), CLASSES[1:], {"train": 0.55, "val": 0.27})
    for name, split in splits.items():
        write_coco(split, RUNS / f"voc-os/instances_{name}.json")
    torch.manual_seed(0)
    detector = untrained()
    detector.backbone.body.load_state_dict(imagenet_resnet18(), strict=False)
    fit(detector, splits["train"], WEIGHTS, steps=4000)


if __name__ == "__main__":
    main(sys.argv[1])
