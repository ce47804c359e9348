"""The `encoder` view: a frozen image model on each box's crop."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detector_ood.capture.hub import cached_commit, from_hub
from detector_ood.core.recipe import EncoderSpec

CROPS_PER_BATCH = 32


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # from torch 2.4


class Encoder:
    """Any Hugging Face or timm image model. It follows the boxes to their device."""

    def __init__(self, spec: EncoderSpec) -> None:
        model = from_hub("AutoModel", spec.name, spec.revision)
        processor = from_hub("AutoImageProcessor", spec.name, spec.revision)
        self.spec = EncoderSpec(spec.name, cached_commit(spec.name, spec.revision), spec.crop_size)
        self.model = getattr(model, "vision_model", model).eval().requires_grad_(False)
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

        _, height, width = picture.shape
        boxes = boxes.detach().float().nan_to_num().clamp(min=0).minimum(boxes.new_tensor([width, height] * 2).float())
        return roi_align(picture[None].float().to(boxes.device), [boxes], self.spec.crop_size, aligned=True)

    def normalised(self, crops: Tensor) -> Tensor:
        return (crops - self._mean.to(crops)) / self._std.to(crops)

    @torch.no_grad()
    def _features(self, crops: Tensor) -> Tensor:
        """(N, 3, S, S) RGB in [0, 1] to (N, D). A ViT's `pooler_output` is often untrained, so it is not used."""
        pixels = self.normalised(crops)
        hidden = self.model(pixels.to(next(self.model.parameters()).dtype), **self._options).last_hidden_state.float()
        if hidden.dim() == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def __call__(self, scenes: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The view for each picture's boxes, in batches that span pictures."""
        if not scenes:
            return torch.zeros(0, self.width)
        crops = torch.cat([self.crops(picture, boxes) for picture, boxes in scenes])
        if self._device != crops.device:
            self.model.to(crops.device, torch.bfloat16 if _has_fast_bfloat16(crops.device) else torch.float32)
            self._device = crops.device
        return torch.cat([self._features(batch) for batch in crops.split(CROPS_PER_BATCH)])
