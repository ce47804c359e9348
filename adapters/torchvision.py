"""torchvision's Faster, Mask and Keypoint R-CNN, RetinaNet, FCOS, SSD and SSDlite."""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD
from torchvision.transforms.functional import pil_to_tensor

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.adapter import check_pixel_range
from detector_ood.capture.graph import Whole
from detector_ood.capture.stages import STAGES, input_channels, last_stages, levels, stage_names
from detector_ood.core.detections import scaled
from detector_ood.core.errors import OODError, listing
from detector_ood.core.scores import Scores
from detector_ood_adapters.torchvision_graph import find_with_rcnn


def _last_layer(module: nn.Module) -> Any:
    return [each for each in module.modules() if isinstance(each, nn.Conv2d | nn.Linear)][-1]


def _stage_count(backbone: Any) -> int | None:
    stages = getattr(getattr(backbone, "fpn", None), "inner_blocks", None)
    return len(stages or getattr(getattr(backbone, "body", None), "return_layers", ())) or None


class TorchvisionAdapter(Adapter):
    takes_tensors = True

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
        self._has_neck = isinstance(detector, SSD) or hasattr(detector.backbone, "body")
        self.channels, count = input_channels(detector.backbone), _stage_count(detector.backbone)
        self.has_one_stage = count == 1
        self.views = ("logits", "head", *(("neck", *stage_names(count)) if self._has_neck else ["backbone"]))

    @property
    def class_columns(self) -> tuple[int, int]:
        return int(self.activation == "softmax"), self.label_count

    @property
    def preparation(self) -> dict[str, str]:
        transform = self.detector.transform
        names = ("min_size", "max_size", "fixed_size", "image_mean", "image_std")
        settings = {name: value for name in names if (value := getattr(transform, name, None)) is not None}
        return {name: " ".join(f"{each:.4g}" for each in np.ravel(value)) for name, value in settings.items()}

    @property
    def _white(self) -> int:
        """The value of a full channel, which shows in what the transform subtracts and divides by."""
        transform = self.detector.transform
        return 255 if max(*transform.image_mean, *transform.image_std) > 2 else 1

    def _taps(self) -> list[tuple[str, Tap]]:
        backbone = self.detector.backbone
        if isinstance(self.detector, SSD):  # its extra layers follow the trunk's two maps
            return [("neck", Tap(backbone, levels)), (STAGES, Tap(backbone, lambda output: [levels(output)[:2]]))]
        if not self._has_neck:
            return [("backbone", Tap(backbone, lambda output: levels(output)[-1:]))]
        neck = Tap(backbone, lambda output: levels(output)[-4:])  # the finest level is dear to pool
        return [("neck", neck), (STAGES, Tap(backbone.body, last_stages))]

    def run(
        self, views: Collection[str], /, images: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Detections]]:
        if (white := self._white) == 1:
            for image in images:
                check_pixel_range(image)
        sizes = Tap(self.detector.transform, lambda output: [(output[0].tensors.shape[-2:], output[0].image_sizes)])
        capture = Capture(self.classifiers, self.label_count, [("sizes", sizes), *self._taps()], views)
        with capture.recording():
            output = self.detector(images, *args, **kwargs)
        [(input_size, resized)] = capture.tapped["sizes"]
        capture.read_stages(input_size)
        found = []
        for index, (kept, image) in enumerate(zip(output, images, strict=True)):
            own = scaled(kept["boxes"], resized[index][1] / image.shape[-1], resized[index][0] / image.shape[-2])
            rows, maps = capture.rows(*capture.locate(kept["scores"])), capture.maps(index)
            columns, picture = (
                (kept["boxes"], kept["scores"], kept["labels"], rows, maps),
                image.detach if white == 1 else partial(image.div, white),
            )
            found.append(Detections(*columns, input_boxes=own, input_size=input_size, picture=picture))
        return output, found

    def whole_graph(self, views: Collection[str], example: Any, **settings: Any) -> Whole | None:
        heads = getattr(self.detector, "roi_heads", None)
        if heads is None or heads.has_mask() or heads.has_keypoint():
            return None
        if type(self.detector).forward is not GeneralizedRCNN.forward and example is None:
            raise OODError(
                f"{type(self.detector).__name__} has its own `forward`. Give an example to check the graph on."
            )
        if settings:
            raise OODError(f"torchvision takes no {listing(settings)} here. Set the detector's own thresholds.")
        pixels = example[0] if isinstance(example, Sequence) or getattr(example, "ndim", 0) == 4 else example
        if not isinstance(pixels, Tensor):
            picture = Image.new(self.image_mode, (320, 256)) if pixels is None else pixels
            pixels = pil_to_tensor(picture) / (255 // self._white)
        twin = type(self)(copy.deepcopy(self.detector).cpu().float())
        pixels, capture = pixels.detach().float().cpu(), partial(Capture, [], self.label_count, twin._taps(), views)
        notes = {"colours": "RGB", "layout": "CHW", "white": self._white, "resize": "none"}
        find, axes = partial(find_with_rcnn, twin.detector, capture), {"pixels": {1: "height", 2: "width"}}

        def expected() -> Tensor:
            [found] = twin.detector([pixels])
            if not len(found["boxes"]) and type(self.detector).forward is not GeneralizedRCNN.forward:
                raise OODError(
                    "The detector has its own `forward`, so the graph is checked. Give an example with boxes."
                )
            return torch.cat([found["scores"][:, None], found["boxes"]], 1)

        return Whole(twin.detector, find, {"pixels": pixels}, axes, notes, expected)

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        return [kept | each.fields() for kept, each in zip(output, scores, strict=True)]

    def detect(
        self, images: Sequence[Image.Image | Tensor], views: Collection[str], min_confidence: float
    ) -> list[Detections]:
        pixels = [each if isinstance(each, Tensor) else pil_to_tensor(each) / (255 // self._white) for each in images]
        return self.run(views, list(map(self.as_input, pixels)))[1]
