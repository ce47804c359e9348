"""torchvision's Faster, Mask and Keypoint R-CNN, RetinaNet, FCOS, SSD and SSDlite."""

from collections.abc import Collection, Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD
from torchvision.transforms.functional import to_tensor

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.core.detections import scaled
from detector_ood.core.errors import OODError
from detector_ood.core.scores import Scores


def _levels(output: Tensor | dict[str, Tensor]) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else list(output.values())


def _last_layer(module: nn.Module) -> Any:
    return [each for each in module.modules() if isinstance(each, nn.Conv2d | nn.Linear)][-1]


class TorchvisionAdapter(Adapter):
    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        if isinstance(detector, GeneralizedRCNN) and hasattr(detector.roi_heads.box_predictor, "cls_score"):
            self.classifiers = [_last_layer(detector.roi_heads.box_predictor.cls_score)]
            self.label_count = self.classifiers[0].out_features
        elif isinstance(detector, RetinaNet | FCOS):
            head = detector.head.classification_head
            self.classifiers, self.label_count, self.activation = [head.cls_logits], head.num_classes, "sigmoid"
        elif isinstance(detector, SSD):
            head = detector.head.classification_head
            self.classifiers, self.label_count = list(map(_last_layer, head.module_list)), head.num_columns
        else:
            raise OODError(
                f"{type(detector).__name__} is not a supported detector. From torchvision, use an R-CNN whose box "
                "predictor has a `cls_score` layer, RetinaNet, FCOS or SSD."
            )
        self.views = ("logits", "head", *(name for name, _ in self._feature_taps()))

    @property
    def class_columns(self) -> tuple[int, int]:
        return int(self.activation == "softmax"), self.label_count

    def _feature_taps(self) -> list[tuple[str, Tap]]:
        backbone = self.detector.backbone
        if isinstance(self.detector, SSD):  # its extra layers follow the trunk's two maps
            trunk = Tap(backbone, lambda output: _levels(output)[:2][-1:])
            return [
                ("neck", Tap(backbone, _levels)),
                ("backbone", trunk),
                ("mid", Tap(backbone, lambda o: _levels(o)[:1])),
            ]
        if not hasattr(backbone, "body"):
            return [("backbone", Tap(backbone, lambda output: _levels(output)[-1:]))]
        return [
            ("neck", Tap(backbone, lambda output: _levels(output)[-4:])),  # the finest level is dear to pool
            ("backbone", Tap(backbone.body, lambda output: _levels(output)[-1:])),
            ("mid", Tap(backbone.body, lambda output: _levels(output)[-2:][:1])),
        ]

    def run(
        self, views: Collection[str], /, images: Sequence[Tensor], targets: Any = None
    ) -> tuple[Any, list[Detections]]:
        transform = self.detector.transform
        if max(transform.image_mean) <= 1 and max(transform.image_std) <= 1:
            for image in images:
                check_pixel_range(image)
        sizes = Tap(transform, lambda output: [(output[0].tensors.shape[-2:], output[0].image_sizes)])
        capture = Capture(self.classifiers, self.label_count, [("sizes", sizes), *self._feature_taps()], views)
        with capture.recording():
            output = self.detector(images, targets)
        [(input_size, resized)] = capture.tapped["sizes"]
        found = []
        for index, (kept, image) in enumerate(zip(output, images, strict=True)):
            own = scaled(kept["boxes"], resized[index][1] / image.shape[-1], resized[index][0] / image.shape[-2])
            rows, maps = capture.rows(*capture.locate(kept["scores"])), capture.maps(index)
            columns = kept["boxes"], kept["scores"], kept["labels"], rows, maps
            found.append(Detections(*columns, input_boxes=own, input_size=input_size, picture=image.detach))
        return output, found

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        return [kept | each.fields() for kept, each in zip(output, scores, strict=True)]

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        return self.run(views, [self.as_input(to_tensor(image)) for image in images])[1]
