"""An MMDetection ATSS on an ImageNet ResNet-18: `python -m benchmarks.detectors.aquarium_atss`."""

from pathlib import Path

import mmdet
import torch
from mmdet.apis import init_detector
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.structures import InstanceData
from safetensors.torch import load_model
from torch import Tensor, nn

from benchmarks.detectors.training import Example, imagenet_resnet18, in_bfloat16, train
from benchmarks.places import AQUARIUM, AQUARIUM_CLASSES, RUNS
from detector_ood import load_dataset

WEIGHTS = RUNS / "aquarium_atss.safetensors"
SIZE = 384


def untrained() -> nn.Module:
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/atss/atss_r18_fpn_8xb8-amp-lsj-200e_coco.py")
    config.model.backbone.frozen_stages = 2
    config.model.data_preprocessor.batch_augments = None
    config.model.neck.update(out_channels=96)
    config.model.bbox_head.update(num_classes=len(AQUARIUM_CLASSES), in_channels=96, feat_channels=96, stacked_convs=2)
    config.model.bbox_head.anchor_generator.octave_base_scale = 5
    config.test_dataloader.dataset.pipeline[1].scale = (512, 512)
    model = init_detector(config, device="cpu", palette="random")
    model.dataset_meta = {"classes": AQUARIUM_CLASSES}
    return model


def build() -> nn.Module:
    model = untrained()
    load_model(model, WEIGHTS)
    return model


def main() -> None:
    torch.manual_seed(0)
    model = untrained().train()
    model.neck.init_weights()
    model.bbox_head.init_weights()
    model.backbone.load_state_dict(imagenet_resnet18(), strict=False)
    for part in (model.backbone, model.neck, model.bbox_head):
        in_bfloat16(part)

    def loss(batch: list[Example]) -> Tensor:
        samples = [DetDataSample(metainfo={"img_shape": (SIZE, SIZE)}) for _ in batch]
        for sample, (_, boxes, labels) in zip(samples, batch, strict=True):
            sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        data = {"inputs": [image.flip(0) * 255 for image, _, _ in batch], "data_samples": samples}
        return model.parse_losses(model(**model.data_preprocessor(data, training=True), mode="loss"))[0]

    data = load_dataset(AQUARIUM, "train")
    train(model, loss, data, AQUARIUM_CLASSES, WEIGHTS, steps=1000, size=SIZE, learning_rate=6e-4)


if __name__ == "__main__":
    main()
