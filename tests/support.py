"""What several tests share."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign, box_iou
from torchvision.transforms.functional import to_tensor

from detector_ood.cli.main import main
from detector_ood.core.recipe import load_recipe
from detector_ood.testing.case import picture

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
AQUARIUM = SHARED / "data/aquarium/openset.yaml"
CLASSES = ["__background__", "cat", "dog"]
QUICK = ["training.steps=40", "flow.blocks=2", "flow.acceptance_width=16", "flow.z_error=0.05"]


def quick(name, *settings):
    return load_recipe(name, [*QUICK, *settings])


def run(*arguments):
    """The command, in this process. Returns 0, or the text of its error."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def shared_folder():
    """The public data and trained detectors beside the checkout. In CI, their absence is a failure."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the benchmark data is not beside the checkout")
    return SHARED


def framework(module):
    """Import a framework, or skip. Where REQUIRED_FRAMEWORKS names it, as in CI, its absence is a failure."""
    if module in os.environ.get("REQUIRED_FRAMEWORKS", "").split(","):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def blobs(count, classes=3, sizes=None, seed=0, shift=0.0):
    """Views that are Gaussian around a mean for each class, and their labels."""
    means, noise = torch.Generator().manual_seed(1234), torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    return {
        name: 3 * torch.randn(classes, size, generator=means)[labels]
        + torch.randn(count, size, generator=noise)
        + shift
        for name, size in (sizes or {"logits": 4, "backbone": 24, "mid": 12}).items()
    }, labels


def plain_support(found, candidates, confidences):
    """The view `support`, box by box, from (M, 4) corners and (M, classes) confidences."""
    totals = []
    for box, label in zip(found.in_input, found.labels, strict=True):
        votes = confidences[box_iou(box[None], candidates)[0] > 0.5, label]
        totals.append(votes[votes > 0.01].sum().clamp(min=0.01))
    return torch.stack(totals).log()


def toy_detector(seed=0):
    """A real Faster R-CNN with seeded random weights, small enough to run in milliseconds."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        stages = [nn.Sequential(nn.Conv2d(a, b, 4, s), nn.ReLU()) for a, b, s in ((3, 12, 4), (12, 16, 2))]
        detector = FasterRCNN(
            BackboneWithFPN(nn.Sequential(*stages), {"0": "0", "1": "1"}, [12, 16], 8),
            min_size=64,
            max_size=96,
            rpn_anchor_generator=AnchorGenerator(((16,), (24,), (32,)), ((1.0,),) * 3),
            rpn_post_nms_top_n_test=12,
            box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 1),
            box_head=TwoMLPHead(8 * 4, 16),
            box_predictor=FastRCNNPredictor(16, len(CLASSES)),
            box_detections_per_img=12,
        )
        layer = detector.roi_heads.box_predictor.cls_score
        nn.init.normal_(layer.weight, std=12)
        with torch.no_grad():  # centre the logits, so that both classes come out
            seen = []
            with layer.register_forward_hook(lambda _, __, logits: seen.append(logits)):
                detector.eval()([to_tensor(picture(0))])
            layer.bias -= seen[0].mean(0) + torch.tensor([1.0, 0, 0])
    return detector


def write_toy_data(root):
    """Labels are the toy detector's own best boxes. On the test split's striped images they get an unknown class."""
    detector, seed = toy_detector(), 0
    for split, count in (("train", 70), ("val", 24), ("test", 24)):
        for folder in ("images", "labels"):
            (root / split / folder).mkdir(parents=True)
        for index in range(count):
            pixels, strange = np.array(picture(seed := seed + 1)), split == "test" and index % 2
            if strange:
                pixels[::2] = 255 - pixels[::2]
            Image.fromarray(pixels).save(root / split / f"images/{index}.png")
            with torch.no_grad():
                [found] = detector([to_tensor(pixels)])
            rows = [
                f"{2 if strange else label - 1} {(x0 + x1) / 192} {(y0 + y1) / 128} {(x1 - x0) / 96} {(y1 - y0) / 64}"
                for (x0, y0, x1, y1), label in zip(found["boxes"][:6].tolist(), found["labels"].tolist(), strict=False)
            ]
            (root / split / f"labels/{index}.txt").write_text("\n".join(rows))
    (root / "data.yaml").write_text(
        "train: train/images\nval: val/images\ntest: test/images\nnames: [cat, dog, newt]\n"
    )
    (root / "model.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom tests.support import CLASSES, toy_detector\n\n"
        "def other():\n    return toy_detector(1)\n"
    )
    return root / "data.yaml"


def write_video(path, images, rate=10, lossless=False):
    av = framework("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1" if lossless else "mpeg4", rate)
        (stream.width, stream.height), stream.pix_fmt = images[0].size, "bgr0" if lossless else "yuv420p"
        stream.bit_rate = 4_000_000
        for frame in (*map(av.VideoFrame.from_image, images), None):
            container.mux(stream.encode(frame))
    return path
