"""The `encoder` view: a frozen image model on each box's crop."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.capture.hub import cached_commit, from_hub
from detector_ood.core.errors import OODError
from detector_ood.core.recipe import EncoderSpec

CROPS_PER_BATCH = 32
_MARGIN, _NARROWEST, _SMALLEST = 1.15, 0.6, 0.1  # of the box's side, its longer side, and the picture's longer side


def quickest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:  # the check exists from torch 2.4
        has_bfloat16 = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _with_context(boxes: Tensor, picture_side: int) -> Tensor:
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) * _MARGIN
    sides = sides.maximum(_NARROWEST * sides.amax(1, keepdim=True)).clamp(min=_SMALLEST * picture_side)
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


class Encoder:
    """Any Hugging Face or timm image model. It follows the boxes to their device."""

    def __init__(self, spec: EncoderSpec) -> None:
        model = from_hub("AutoModel", spec.name, spec.revision)
        processor = from_hub("AutoImageProcessor", spec.name, spec.revision)
        self.spec = replace(spec, revision=cached_commit(spec.name, spec.revision))
        if spec.reads_text:
            if not hasattr(model, "text_model"):
                raise OODError(
                    f"{spec.name} reads no text. Name a model like SigLIP or CLIP, or use the recipe `encoder`."
                )
            del model.text_model  # the checkpoint holds what it gave
        self.model = (model if spec.reads_text else getattr(model, "vision_model", model)).eval().requires_grad_(False)
        timm_config = getattr(processor, "data_config", None)
        mean, std = (timm_config[key] if timm_config else getattr(processor, f"image_{key}") for key in ("mean", "std"))
        self._mean, self._std = torch.tensor(mean).view(3, 1, 1), torch.tensor(std).view(3, 1, 1)
        self._has_class_token = any("cls_token" in name or "class_emb" in name for name in self.model.state_dict())
        self._options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self._options["interpolate_pos_encoding"] = True
        self._device: torch.device | None = None
        self.width = self._features(torch.zeros(1, 3, spec.crop_size, spec.crop_size)).shape[1]

    def crops(self, picture: Tensor, boxes: Tensor) -> Tensor:
        from torchvision.ops import roi_align  # here: on old torch, importing it also starts any ONNX Runtime

        channels, height, width = picture.shape
        picture = picture[:3] if channels >= 3 else picture[:1].expand(3, -1, -1)
        limits = torch.tensor([width, height] * 2, device=boxes.device)
        boxes = boxes.detach().float().nan_to_num().clamp(min=0).minimum(limits)
        if self.spec.context:
            boxes = _with_context(boxes, max(width, height)).clamp(min=0).minimum(limits)
        return roi_align(picture[None].float().to(boxes.device), [boxes], self.spec.crop_size, aligned=True)

    def normalised(self, crops: Tensor) -> Tensor:
        return (crops - self._mean.to(crops)) / self._std.to(crops)

    @torch.no_grad()
    def _features(self, crops: Tensor) -> Tensor:
        """(N, 3, S, S) RGB in [0, 1] to (N, D). A ViT's `pooler_output` is often untrained, so it is not used."""
        pixels = self.normalised(crops).to(next(self.model.parameters()).dtype)
        if self.spec.reads_text:
            return normalize(self.model.get_image_features(pixels, **self._options).pooler_output.float())
        hidden = self.model(pixels, **self._options).last_hidden_state.float()
        if hidden.dim() == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def __call__(self, scenes: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The view for each picture's boxes, in batches that span pictures."""
        if not scenes:
            return torch.zeros(0, self.width)
        crops = torch.cat([self.crops(picture, boxes) for picture, boxes in scenes])
        if self._device != crops.device:
            self.model.to(crops.device, quickest_dtype(crops.device))
            self._device = crops.device
        return torch.cat([self._features(batch) for batch in crops.split(CROPS_PER_BATCH)])
