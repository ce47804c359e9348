"""One training loop for all benchmark detectors."""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_model
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor
from tqdm import trange

from detector_ood.data import Dataset, Sample, read_image

Example = tuple[Tensor, Tensor, Tensor]  # a square RGB image in [0, 1], its xyxy boxes, their labels from 0


def imagenet_resnet18() -> dict[str, Tensor]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def augmented(sample: Sample, names: Sequence[str], size: int) -> Example:
    """A flipped, rescaled square cut from the image."""
    image = read_image(sample.image_path)
    side = max(image.size) * random.uniform(0.65, 1.05)
    left, top = (round(random.uniform(0, max(extent - side, 0))) for extent in image.size)
    pixels = to_tensor(image.crop((left, top, left + round(side), top + round(side))).resize((size, size), 2))
    whole = (torch.from_numpy(sample.boxes) - torch.tensor([left, top] * 2)) * size / round(side)
    boxes = whole.clamp(0, size)
    visible = (boxes[:, 2:] - boxes[:, :2]).prod(1) > 0.4 * (whole[:, 2:] - whole[:, :2]).prod(1)
    if random.random() < 0.5:
        pixels, boxes = (
            pixels.flip(-1),
            boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1] * 2) + torch.tensor([size, 0] * 2),
        )
    labels = torch.tensor([names.index(name) for name in sample.class_names], dtype=torch.long)
    return pixels, boxes[visible], labels[visible]


def train(
    model: nn.Module,
    loss: Callable[[list[Example]], Tensor],
    data: Dataset,
    names: Sequence[str],
    weights: Path,
    *,
    steps: int,
    size: int,
    learning_rate: float,
    batch_size: int = 4,
    seed: int = 0,
) -> None:
    random.seed(seed)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 0.5 + 0.5 * math.cos(math.pi * step / steps))
    )
    for _ in (progress := trange(steps, mininterval=20)):
        value = loss([augmented(sample, names, size) for sample in random.sample(data.samples, batch_size)])
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=value.item(), refresh=False)
    weights.parent.mkdir(exist_ok=True)
    save_model(model.to(memory_format=torch.contiguous_format), str(weights))


def in_bfloat16(module: nn.Module) -> None:
    """Run one module's convolutions in bfloat16 and hand on float32, which keeps box arithmetic exact."""
    forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    module.forward = lambda *args: torch.utils._pytree.tree_map_only(Tensor, Tensor.float, forward(*args))
