"""Any single-stage, two-stage or transformer detector, by its base class."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.models import DetectionTransformer, SingleStageDetector, TwoStageDetector
from mmdet.utils import get_test_pipeline_cfg
from mmengine.model import BaseTTAModel
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from PIL.Image import Image
from torch import Tensor, nn

from detector_ood.capture import Adapter, Capture, Detections, Tap
from detector_ood.capture.stages import STAGES, last_stages, levels, stage_names
from detector_ood.capture.wrapped import Scorer, Scoring, twin_of
from detector_ood.core.detections import Rows, scaled
from detector_ood.core.errors import OODError
from detector_ood.core.scores import VIEWS_FIELD, Scores
from detector_ood.core.tracing import refuse_tracing
from detector_ood.data import Dataset
from detector_ood.data.images import AS_STORED

_NOT_OF_PIXELS = ("type", "meta_keys", "_scope_")
_NO_TTA = "Test-time augmentation is not supported: a merged box has no logits of its own. Turn it off."


def _uses_soft_nms(config: Any) -> bool:
    return isinstance(config, Mapping) and (
        config.get("type") == "soft_nms" or any(map(_uses_soft_nms, config.values()))
    )


def _classifiers(head: nn.Module, width: int) -> list[Any]:
    """The detection head's layers that could give class logits. Tracing tells which of them did."""
    activated = [
        part for block in head.modules() if getattr(block, "with_activation", False) for part in block.modules()
    ]
    return [
        layer
        for name, layer in head.named_modules()
        if "cls" in name and layer not in activated
        if (isinstance(layer, nn.Linear) and layer.out_features == width)
        or (isinstance(layer, nn.Conv2d) and layer.out_channels % width == 0)
    ]


def _mmyolo_width(head: Any) -> int:
    return head.num_classes if hasattr(head, "head_module") else 0


def _stage_count(detector: Any) -> int | None:
    stages = getattr(detector.backbone, "out_indices", None) or getattr(
        getattr(detector, "neck", None), "in_channels", 0
    )
    return len(stages) if isinstance(stages, Sized) else None


def _as_loaded(image: Image, to_float32: bool) -> np.ndarray:
    """What OpenCV gives for such a file."""
    pixels = np.array(image, dtype=np.float32 if to_float32 else None)
    return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])


class MMDetAdapter(Adapter):
    arrays_are_bgr = True

    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        name = type(detector).__name__
        if isinstance(detector, BaseTTAModel):
            raise OODError(_NO_TTA)
        if hasattr(detector, "panoptic_fusion_head"):
            raise OODError(f"{name} is not supported: it gives panoptic segments, not boxes.")
        if isinstance(detector, TwoStageDetector) and detector.with_bbox:
            stages = detector.roi_head.bbox_head
            stages = list(stages) if isinstance(stages, nn.ModuleList) else [stages]
            # Cascades average their stages' logits. Sparse R-CNN, which has no RPN scores, uses the last alone.
            heads = stages[-1:] if hasattr(detector.roi_head, "proposal_feature_channel") else stages
            self.width = getattr(getattr(heads[-1], "fc_cls", None), "out_features", 0)
        elif isinstance(detector, SingleStageDetector | DetectionTransformer):
            heads = [detector.bbox_head]
            self.width = getattr(detector.bbox_head, "cls_out_channels", 0) or _mmyolo_width(detector.bbox_head)
        else:
            raise OODError(f"{name} is not supported: it is not a single-stage, two-stage or transformer box detector.")
        if _uses_soft_nms(detector.test_cfg):
            raise OODError("Soft-NMS is not supported: it makes new scores. Set the NMS type in `test_cfg` to 'nms'.")
        self.classifiers = [layer for head in heads for layer in _classifiers(head, self.width)] if self.width else []
        if not self.classifiers:
            raise OODError(f"{name} is not supported: its {type(heads[-1]).__name__} has no per-box class logits.")
        self.stage_count, self.label_count = len(heads), heads[-1].num_classes
        self.activation = "sigmoid" if self.width == self.label_count else "softmax"
        self.has_one_stage = _stage_count(detector) == 1
        self.views = ("logits", "head", *stage_names(_stage_count(detector)), *["neck"] * detector.with_neck)

    @property
    def class_names(self) -> Sequence[str] | None:  # type: ignore[override]
        names = (getattr(self.detector, "dataset_meta", None) or {}).get("classes", ())
        return list(names) if len(names) == self.label_count else None

    def run(
        self, views: Collection[str], /, batch_inputs: Tensor, batch_data_samples: Any, rescale: bool = True
    ) -> tuple[Any, list[Detections]]:
        if any(sample.get("flip") for sample in batch_data_samples):
            raise OODError(_NO_TTA)
        detector = self.detector
        taps = [(STAGES, Tap(detector.backbone, last_stages))]
        if detector.with_neck:
            taps.append(("neck", Tap(detector.neck, lambda output: levels(output)[-4:])))
        capture = Capture(self.classifiers, self.width, taps, views)
        with capture.recording():
            output = getattr(detector, "plain_predict", detector.predict)(
                batch_inputs, batch_data_samples, rescale=rescale
            )
        capture.read_stages(batch_inputs.shape[-2:])
        found = []
        for index, sample in enumerate(output):
            kept = sample.pred_instances
            boxes = kept.bboxes.float()
            own = scaled(boxes, *sample.scale_factor) if rescale else boxes
            if rescale and (padding := sample.get("pad_param")) is not None:  # MMYOLO's: top, bottom, left, right
                own = own + own.new_tensor([float(padding[side]) for side in (2, 0, 2, 0)])
            columns = boxes, kept.scores, kept.labels, self._rows(capture, kept), capture.maps(index)
            size, picture = batch_inputs.shape[-2:], partial(self._picture, batch_inputs[index])
            found.append(Detections(*columns, input_boxes=own, input_size=size, picture=picture, picture_boxes=own))
        return output, found

    def _rows(self, capture: Capture, kept: Any) -> Rows:
        call, position = capture.locate(kept.scores)
        if self.stage_count == 1 or not len(call):
            return capture.rows(call, position)
        if len(capture.calls) != self.stage_count:
            raise OODError(f"{type(self.detector).__name__} is not supported: its stages do not each classify once.")
        stages = [capture.rows(np.full_like(call, stage), position) for stage in range(self.stage_count)]
        stages[-1]["logits"] = torch.stack([stage["logits"] for stage in stages]).mean(0)
        return stages[-1]

    def _picture(self, pixels: Tensor) -> Tensor:
        preprocessor = self.detector.data_preprocessor
        if getattr(preprocessor, "_enable_normalize", False):
            pixels = pixels * preprocessor.std + preprocessor.mean
        return (pixels if getattr(preprocessor, "_channel_conversion", False) else pixels[:3].flip(0)) / 255

    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        for sample, each in zip(output, scores, strict=True):
            fields = each.fields()
            if each.views:  # as instances of their own, they follow indexing and `.cpu()`
                fields[VIEWS_FIELD] = InstanceData(**each.views)
            sample.pred_instances.set_data(fields)
        return output

    def wrap(self, scorer: Scorer) -> Any:
        twin = twin_of(self.detector, _ScoredDetector, ood_scorer=scorer)
        twin.ood_adapter = type(self)(twin)
        return twin

    @property
    def _steps(self) -> list[Any]:
        """The test pipeline, whose first step loads the image."""
        if not hasattr(self.detector, "cfg"):
            raise OODError("The detector has no `cfg` to prepare images with. Build it with `init_detector`.")
        return [step for step in get_test_pipeline_cfg(self.detector.cfg) if "LoadAnnotations" not in str(step["type"])]

    @property
    def image_mode(self) -> str:
        colours = self._steps[0].get("color_type", "color")
        return AS_STORED if colours == "unchanged" else "L" if colours.startswith("grayscale") else "RGB"

    @property
    def preparation(self) -> dict[str, str]:
        if not hasattr(self.detector, "cfg"):
            return {}
        steps = [{key: each for key, each in step.items() if key not in _NOT_OF_PIXELS} for step in self._steps[1:]]
        return {
            "pipeline": json.dumps(list(filter(None, steps)), sort_keys=True, default=str),
            "colours": self.image_mode,
        }

    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        steps = [{"type": "mmdet.LoadImageFromNDArray"}, *copy.deepcopy(self._steps[1:])]
        with DefaultScope.overwrite_default_scope(self.detector.cfg.get("default_scope") or "mmdet"):
            pipeline, to_float32 = Compose(steps), self._steps[0].get("to_float32", False)
        packed = [pipeline({"img": _as_loaded(image, to_float32), "img_id": 0}) for image in images]
        data = self.detector.data_preprocessor({key: [each[key] for each in packed] for key in packed[0]}, False)
        return self.run(views, self.as_input(data["inputs"]), data["data_samples"])[1]

    def dataset(self, data: Any, split: str | None) -> Dataset | None:
        from detector_ood_adapters.mmdet.data import dataset_of

        return dataset_of(data, split)


class _ScoredDetector(Scoring):
    """`forward`, `test_step` and `val_step` all call `predict`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse_tracing()
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def plain_predict(self, *args: Any, **kwargs: Any) -> Any:
        return super().predict(*args, **kwargs)  # type: ignore[misc]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self.ood_adapter.scored(self.ood_scorer, *args, **kwargs)
