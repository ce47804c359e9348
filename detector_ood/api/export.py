"""A wrapped model as one ONNX file: from pixels where the adapter can, and otherwise from feature maps."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from detector_ood.api.head import OODHead
from detector_ood.capture.adapter import Adapter
from detector_ood.capture.graph import Kept, Whole, views_in_graph
from detector_ood.capture.stages import input_channels
from detector_ood.core.detections import Detections
from detector_ood.core.errors import OODError
from detector_ood.core.views import LOGITS, needs_encoder
from detector_ood.data.images import AS_STORED
from detector_ood.score.export import Outputs, as_onnx, score_outputs

log = logging.getLogger(__name__)


def model_graph(
    adapter: Adapter,
    head: OODHead,
    rate: float,
    aliases: Mapping[str, str],
    example: Any,
    from_maps: bool,
    settings: Mapping[str, Any],
) -> bytes:
    """`aliases` has each view that the head reads, with the one that the detector gives for it."""
    if needs_encoder(aliases):
        raise OODError(
            f"The recipe {head.info.recipe.name!r} has a second network, {head.info.recipe.encoder.name}, which cannot "
            "be exported with the detector. Fit with `default`, or export the head alone: `head.export_onnx(path)`."
        )
    adapter.check_eval_mode()
    names = set(aliases.values())

    def fields(kept: Kept) -> Outputs:
        views = views_in_graph(kept, names)
        judged = kept.scores >= head.info.min_confidence
        return score_outputs(
            head.score, {name: views[each] for name, each in aliases.items()}, kept.labels, rate, judged
        )

    with torch.no_grad():
        whole = None if from_maps else adapter.whole_graph(names, example, **settings)
        if whole is not None:
            _check_same_boxes(adapter, whole)

            def compute(*inputs: Tensor) -> Outputs:
                kept = whole.find(*inputs)
                return {
                    "boxes": kept.boxes,
                    "scores": kept.scores,
                    "labels": kept.labels,
                    "image": kept.image,
                } | fields(kept)

            notes = {"preparation": whole.preparation}
            return as_onnx(compute, whole.inputs, whole.axes, head.score, head.info, rate, whole.network, notes)
        if not from_maps:
            log.warning(
                "%s cannot be exported whole, so the graph takes its feature maps, boxes and logits",
                type(adapter.detector).__name__,
            )
        found, layers = _with_layer_names(adapter, names)

    maps = {
        f"{name}_{index}" if len(own) > 1 else name: (name, each)
        for name, own in found.maps.items()
        if name in names
        for index, each in enumerate(own)
    }
    rows = {name: torch.ones(3, each.shape[1]) for name, each in found.rows.items() if name in names}
    boxes = {
        "boxes": torch.tensor([[0.0, 0, 9, 9]] * 3),
        "scores": torch.ones(3),
        "labels": torch.zeros(3).long(),
        "image": torch.zeros(3).long(),
    }
    inputs = {key: each[None].float().cpu().clone() for key, (_, each) in maps.items()} | boxes | rows
    inputs["input_size"] = torch.tensor(list(found.input_size), dtype=torch.float32)

    def from_inputs(*values: Tensor) -> Outputs:
        given = dict(zip(inputs, values, strict=True))
        own = {name: [given[key] for key, (view, _) in maps.items() if view == name] for name in names}
        columns = (given[name] for name in boxes)
        return fields(Kept(*columns, {name: given[name] for name in rows}, own, given["boxes"], given["input_size"]))  # type: ignore[call-arg, arg-type]

    axes = {key: {0: "batch", 2: f"{key}_rows", 3: f"{key}_columns"} for key in maps} | {
        name: {0: "count"} for name in (*boxes, *rows)
    }
    named = {key: layers.get(each.untyped_storage().data_ptr()) for key, (_, each) in maps.items()} | {
        LOGITS: adapter.classifier_names
    }
    return as_onnx(
        from_inputs,
        inputs,
        axes,
        head.score,
        head.info,
        rate,
        notes={"layers": named, "preparation": adapter.preparation},
    )


def _check_same_boxes(adapter: Adapter, whole: Whole) -> None:
    """The graph has its own copy of the stock post-processing, which a subclass may have changed."""
    kept, theirs = whole.find(*whole.inputs.values()), whole.expected().float().cpu()
    ours = kept.scores if theirs.dim() == 1 else torch.cat([kept.scores[:, None], kept.boxes], 1)
    if ours.shape != theirs.shape or not torch.allclose(ours.sort(0).values, theirs.sort(0).values, 1e-3, 2e-3):
        raise OODError(
            f"On the example, the graph gives other boxes than this {type(adapter.detector).__name__} does "
            f"({len(ours)} and {len(theirs)}). Export it from the CPU in float32. If it has its own post-processing, "
            "use `from_maps=True` (--from-maps)."
        )


def _with_layer_names(adapter: Adapter, views: set[str]) -> tuple[Detections, dict[int, str]]:
    """One detection, and by the address of its memory, the outermost layer that returned each tensor."""
    outputs = []  # kept, so that no address serves twice
    picture = Image.new(
        {1: "L", 4: "RGBA"}.get(input_channels(adapter.network), "RGB")
        if adapter.image_mode == AS_STORED
        else adapter.image_mode,
        (320, 256),
    )

    def note(module: nn.Module, args: Any, output: Any) -> None:
        outputs.append((module, output))

    with nn.modules.module.register_module_forward_hook(note):
        [found] = adapter.detect([picture], views, 0.5)
    names: dict[nn.Module, str] = {}
    for module in (adapter.network, *(each for each, _ in reversed(outputs))):  # a framework may run a copy
        names |= {} if module in names else {each: name for name, each in module.named_modules()}
    tensors = ((module, each) for module, each in outputs if isinstance(each, Tensor))
    return found, {each.untyped_storage().data_ptr(): names[module] for module, each in tensors}
