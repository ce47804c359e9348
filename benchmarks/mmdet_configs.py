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

from detector_ood import OODError, OODHead, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.detections import views_of
from tests.adapters.case import IMAGES
from tests.adapters.contract import assert_same_predictions
from tests.adapters.mmdet_zoo import CONFIGS, MMDet, initialised, small_config

WORKS, WRONG = "works", "WRONG"
NOT_DETECTION = ("_base_", "common", "bytetrack", "deepsort", "ocsort", "qdtrack", "reid", "sort", "strongsort")


class AnyModel(MMDet):
    def layers(self, model: Any) -> list[Any]:
        return [layer for layer in adapter_for(model).classifiers if layer.bias is not None]


def shallow(node: Any) -> None:
    if isinstance(node, dict):
        if node.get("type") in ("ResNet", "ResNeXt") and node["depth"] >= 50:
            node.update(type="ResNet", depth=50, style="pytorch", norm_cfg={"type": "BN"})
            node.pop("groups", None), node.pop("base_width", None)
        if node.get("type") == "DetDataPreprocessor":
            node.update(mean=[120] * 3, std=[60] * 3, bgr_to_rgb=True, batch_augments=None)
        if node.get("fc_out_channels") == 1024 and node["type"] == "Shared2FCBBoxHead":
            node["fc_out_channels"] = 64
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


def verdict(config: Config) -> str:
    torch.manual_seed(0)
    case = AnyModel("", [])
    try:
        model = initialised(config)
    except Exception as error:
        return f"does not build here ({type(error).__name__})"
    try:
        adapter = adapter_for(model)
        try:
            [bare] = case.predict(case.enliven(model), IMAGES[:1])
        except Exception as error:
            return f"does not run here even unwrapped ({type(error).__name__})"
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


def main(pattern: str = "*") -> None:
    for kind in (ResNet, ResNeXt, Res2Net, ResNeSt, DetectoRS_ResNet):
        kind.arch_settings = {depth: (block, (1, 1, 1, 1)) for depth, (block, _) in kind.arch_settings.items()}
    known: dict[str, str] = {}
    table: dict[str, Counter[str]] = defaultdict(Counter)
    for path in sorted(CONFIGS.glob(f"{pattern}/**/*.py")):
        name = path.relative_to(CONFIGS)
        if name.parts[0] in NOT_DETECTION:
            continue
        with contextlib.redirect_stdout(sys.stderr):
            try:
                config = small_config(str(name), classes=None)
            except Exception as error:
                if "model" not in str(error):
                    table[f"does not build here ({type(error).__name__})"][name.parts[0]] += 1
                continue
            shallow(config.model)
            key = json.dumps({**config.model, "train_cfg": None}, sort_keys=True, default=str)
            known[key] = known.get(key) or verdict(config)
            print("RESULT", name, known[key], flush=True)
        table[known[key]][name.parts[0]] += 1
    print("| Outcome | Configs | Folders |\n| --- | ---: | --- |")
    for outcome, folders in sorted(table.items(), key=lambda item: (item[0] != WORKS, item[0][0] != "r", item[0])):
        print(f"| {outcome} | {folders.total()} | {', '.join(f'{name} ({n})' for name, n in folders.items())} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
