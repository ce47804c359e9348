"""Wrap every model config that MMDetection ships: `python -m benchmarks.mmdet_configs > table.md`.

Weights are random, and every deep ResNet or ResNeXt becomes one ResNet with a block a stage. Configs that then
describe the same model are run once.
A model works if its predictions are bit-identical, and if raising the logit that the adapter names for a box raises
that box's score in the bare model.
"""

import contextlib
import json
import re
import sys
from collections import Counter, defaultdict
from typing import Any

import torch
from mmdet.models import Res2Net, ResNeSt, ResNet, ResNeXt
from mmdet.models.backbones.detectors_resnet import DetectoRS_ResNet
from mmengine import Config
from torch import Tensor, nn

from benchmarks.places import RUNS
from detector_ood import OODError, OODHead, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.views import views_of
from detector_ood.core.files import write_whole
from detector_ood.testing.case import IMAGES
from detector_ood.testing.contract import assert_same_predictions
from tests.adapters.mmdet_zoo import CONFIGS, MMDet, initialised, small_config

RPN = small_config("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py").model
WORKS, WRONG = "works", "WRONG"
NOT_DETECTION = (
    "masktrack_rcnn",
    "mask2former_vis",
    "_base_",
    "common",
    "bytetrack",
    "deepsort",
    "ocsort",
    "qdtrack",
    "reid",
    "sort",
    "strongsort",
)


class AnyModel(MMDet):
    def layers(self, model: Any) -> list[Any]:
        return [layer for layer in adapter_for(model).classifiers if layer.bias is not None]


def shallow(node: Any) -> None:
    if isinstance(node, dict):
        if node.get("type") in ("ResNet", "ResNeXt") and node["depth"] >= 50:
            node.update(type="ResNet", depth=50, style="pytorch")
            node.pop("groups", None), node.pop("base_width", None)
        if node.get("type") == "DetDataPreprocessor":
            node.update(mean=[120] * 3, std=[60] * 3, bgr_to_rgb=True, batch_augments=None)
        if node.get("fc_out_channels") == 1024 and node["type"] == "Shared2FCBBoxHead":
            node["fc_out_channels"] = 64
        if node.get("type") == "MMSyncBN":
            node["type"] = "BN"
        if node.get("num_classes", 0) > 2000:
            node["num_classes"] = 1203  # as many as LVIS, which is enough to reach NMS class by class
        if node.get("type") == "NormedLinear":
            node["tempearture"] = 5  # sic; a score that is already 1 could not be raised
        if node.get("type") == "QueryInst":
            node["test_cfg"]["rcnn"]["max_per_img"] = node["rpn_head"]["num_proposals"] = 12
        if "score_thr" in node:
            node["score_thr"] = 0
        if node.get("type") == "FastRCNN":  # it reads its proposals from a file; give it an RPN's
            node.update(type="FasterRCNN", rpn_head=RPN.rpn_head, train_cfg=None)
            node["test_cfg"]["rpn"] = RPN.test_cfg.rpn
        for key in ("frozen_stages", "norm_eval", "pad_mask"):
            node.pop(key, None)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        shallow(child)


def raised_scores(case: MMDet, model: Any, views: dict[str, Tensor], label: int) -> dict[str, Tensor]:
    width = len(views["logits"])

    def raise_one(layer: nn.Module, args: Any, logits: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            rows, features = logits.unflatten(1, (-1, width)).movedim(2, -1), args[0].movedim(1, -1)
            own = (rows == views["logits"]).all(-1) & (features == views["head"][: features.shape[-1]]).all(-1)[:, None]
        else:
            rows, own = logits, (args[0] == views["head"]).all(-1)
        rows[..., label][own] += 0.5

    with contextlib.ExitStack() as stack:
        for layer in set(adapter_for(model).classifiers):
            stack.enter_context(layer.register_forward_hook(raise_one))
        return case.predict(model, IMAGES[:1])[0]


def cause(error: Exception) -> str:
    text = str(error)
    if "implementation for device cpu" in text:
        return "an operator needs CUDA"
    if "no attribute 'backbone'" in text:
        return "`init_detector` cannot build a model that wraps another"
    if isinstance(error, OSError):
        return "it needs a file or model that is not shipped"
    return "it needs another package" if isinstance(error, ImportError) or "install" in text else f"{error!r:.90}"


def verdict(config: Config) -> str:
    torch.manual_seed(0)
    case = AnyModel("", [])
    model = initialised(config)
    try:
        adapter = adapter_for(model)
        try:
            [bare] = case.predict(case.enliven(model, lambda: case.predict(model, IMAGES[:1])), IMAGES[:1])
        except Exception as error:
            return f"does not run here even unwrapped: {cause(error)}"
        with torch.no_grad():
            [found] = adapter.detect(IMAGES[:1], adapter.views, 0)
        views = views_of([found], adapter.views)
        head = OODHead.fit({"logits": torch.randn(40, adapter.width)}, torch.zeros(40))
        assert_same_predictions(case.predict(wrap_with_ood(model, head), IMAGES[:1]), [bare])
    except OODError as error:
        return "refused: " + re.sub(r"^\w+ is not supported: ", "", str(error)).partition(". ")[0].rstrip(".")
    except Exception as error:
        return f"{WRONG}: {error!r:.200}"
    if not len(found):
        return f"{WRONG}: no box to check"
    row = len(found) // 2
    after = raised_scores(case, model, {name: view[row] for name, view in views.items()}, int(found.labels[row]))
    same_box = ((after["boxes"] - bare["boxes"][row]).abs().amax(1) < 1) & (after["labels"] == found.labels[row])
    return WORKS if (after["scores"][same_box] > bare["scores"][row]).any() else f"{WRONG}: not the box's own logits"


def main() -> None:
    for kind in (ResNet, ResNeXt, Res2Net, ResNeSt, DetectoRS_ResNet):
        kind.arch_settings = {depth: (block, (1, 1, 1, 1)) for depth, (block, _) in kind.arch_settings.items()}
    store, by_model = RUNS / "mmdet_configs.json", {}
    verdicts = json.loads(store.read_text()) if store.exists() else {}  # a second run retries only what failed
    for name in sorted(path.relative_to(CONFIGS).as_posix() for path in CONFIGS.rglob("*.py")):
        if (
            name.split("/")[0] in NOT_DETECTION
            or "classification" in name
            or verdicts.get(name, "").startswith((WORKS, "refused"))
        ):
            continue
        with contextlib.redirect_stdout(sys.stderr):
            try:
                if "model" not in Config.fromfile(CONFIGS / name):
                    continue
                config = small_config(name, classes=None)
                shallow(config.model)
                if "_p6_" in name or name.startswith(
                    ("ddod", "fpg", "nas_f", "tood", "vfnet", "dyhead", "reppoints", "legacy", "pisa")
                ):
                    config.model.data_preprocessor.pad_size_divisor = 384  # their coarsest level needs a few cells
                key = json.dumps({**config.model, "train_cfg": None}, sort_keys=True, default=str)
                verdicts[name] = by_model[key] = by_model.get(key) or verdict(config)
            except Exception as error:
                verdicts[name] = f"does not build here: {cause(error)}"
            print(name, verdicts[name], flush=True)
        write_whole(store, json.dumps(verdicts))
    table: dict[str, Counter[str]] = defaultdict(Counter)
    for name, outcome in sorted(verdicts.items()):
        table[outcome][name.split("/")[0]] += 1
    print("| Outcome | Configs | Folders |\n| --- | ---: | --- |")
    for outcome, folders in sorted(table.items(), key=lambda item: (item[0] != WORKS, item[0][0] != "r", item[0])):
        print(f"| {outcome} | {folders.total()} | {', '.join(f'{name} ({n})' for name, n in folders.items())} |")


if __name__ == "__main__":
    main()
