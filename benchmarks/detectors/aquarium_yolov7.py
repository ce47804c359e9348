"""YOLOv7-tiny's neck and head on an ImageNet ResNet-18: `python -m benchmarks.detectors.aquarium_yolov7`."""

from importlib.resources import files

import torch
from models.yolo import Model
from safetensors.torch import load_model
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.ops import FrozenBatchNorm2d, box_convert
from torchvision.transforms import Normalize

from benchmarks.detectors.training import Example, imagenet_resnet18, in_bfloat16, train
from benchmarks.places import AQUARIUM, AQUARIUM_CLASSES, RUNS
from detector_ood import load_dataset

WEIGHTS = RUNS / "aquarium_yolov7.safetensors"
SIZE = 384


def untrained() -> Model:
    model = Model(str(files("cfg") / "training/yolov7-tiny.yaml"), nc=len(AQUARIUM_CLASSES))
    model.names, model.imgsz = AQUARIUM_CLASSES, 512
    # From random weights it learns nothing in minutes. ResNet-18's stages have the same widths and strides.
    trunk = resnet18(norm_layer=FrozenBatchNorm2d)
    trunk.load_state_dict(imagenet_resnet18())
    normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    stem = nn.Sequential(normalize, *list(trunk.children())[:6]).requires_grad_(False)
    stages = {14: stem, 21: trunk.layer3, 28: trunk.layer4}
    for index in range(len(model.yaml["backbone"])):
        layer = model.model[index] = stages.get(index, nn.Identity())
        layer.i, layer.f = index, -1
    return model


def build() -> Model:
    model = untrained()
    load_model(model, WEIGHTS)
    return model.eval()


def main() -> None:
    from utils.loss import ComputeLoss

    torch.manual_seed(0)
    model = untrained()
    model.gr = 0.5
    model.hyp = {"box": 0.05, "cls": 0.1, "obj": 0.7, "cls_pw": 1.0, "obj_pw": 2.0, "anchor_t": 4.0, "fl_gamma": 0.0}
    criterion = ComputeLoss(model)
    in_bfloat16(model)
    # The upstream loss clamps integers with float tensors, which today's torch refuses.
    clamp = Tensor.clamp_
    Tensor.clamp_ = lambda self, low, high=None: clamp(self, low, high if self.is_floating_point() else int(high))

    def loss(batch: list[Example]) -> Tensor:
        targets = [
            torch.column_stack([torch.full_like(labels, index), labels, box_convert(boxes, "xyxy", "cxcywh") / SIZE])
            for index, (_, boxes, labels) in enumerate(batch)
        ]
        return criterion(model(torch.stack([image for image, _, _ in batch])), torch.cat(targets))[0]

    data = load_dataset(AQUARIUM, "train")
    train(model, loss, data, AQUARIUM_CLASSES, WEIGHTS, steps=1500, size=SIZE, learning_rate=1e-3)


if __name__ == "__main__":
    main()
