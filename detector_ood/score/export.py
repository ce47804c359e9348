"""The score as an ONNX file, by torch's own exporter."""

import inspect
import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from detector_ood.core.errors import OODError, require
from detector_ood.core.scores import FIELDS
from detector_ood.flows import Flow
from detector_ood.score.info import HeadInfo
from detector_ood.score.memory import FAMILIAR
from detector_ood.score.score import Score

OPSET = 17  # the newest that TensorRT 8.6, and so JetPack 6.0, reads
Outputs = dict[str, Tensor]


def score_outputs(
    score: Score, views: Mapping[str, Tensor], labels: Tensor, rate: float, judged: Tensor | None = None
) -> Outputs:
    """The fields by name. Boxes outside the mask `judged` get what a wrapped model gives those that are too weak."""
    total, p_value, parts = score(views, labels)
    names = {} if score.lesson is None else {"taught_name": score.lesson.name_of(views, score.known(labels))}
    if judged is not None:
        total, p_value, parts = (
            total.masked_fill(~judged, 0),
            p_value.masked_fill(~judged, 1),
            parts.masked_fill(~judged[:, None], 0),
        )
        names = {key: each.masked_fill(~judged, FAMILIAR) for key, each in names.items()}
    return dict(zip(FIELDS, (total, p_value, p_value <= rate), strict=True)) | {"view_parts": parts} | names


class _Graph(nn.Module):
    def __init__(self, compute: Callable[..., Outputs], *holders: nn.Module) -> None:
        super().__init__()
        self.compute, self.holders = compute, nn.ModuleList(holders)
        self.train(False)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute(*inputs).values())


def head_graph(score: Score, info: HeadInfo, rate: float) -> bytes:
    """Its inputs are the views and `labels`, for any number of boxes."""
    example = {name: torch.ones(3, size) for name, size in info.view_sizes.items()} | {
        "labels": torch.zeros(3, dtype=torch.long)
    }

    def compute(*inputs: Tensor) -> Outputs:
        return score_outputs(score, dict(zip(info.view_sizes, inputs, strict=False)), inputs[-1], rate)

    return as_onnx(compute, example, {name: {0: "count"} for name in example}, score, info, rate)


def as_onnx(
    compute: Callable[..., Outputs],
    example: Mapping[str, Tensor],
    axes: Mapping[str, Mapping[int, str]],
    score: Score,
    info: HeadInfo,
    rate: float,
    network: nn.Module | None = None,
    notes: Mapping[str, Any] | None = None,
) -> bytes:
    """By the tracing exporter, the one that every supported torch has and that writes this opset."""
    if any(isinstance(each, Flow) and each.spec.architecture == "nsf" for each in score.modules()):
        raise OODError("A spline flow cannot be exported. Fit with the architecture 'glow' or 'realnvp'.")
    onnx = require("onnx", extra="onnx")
    torch.onnx.register_custom_op_symbolic("aten::asinh", lambda graph, x: graph.op("Asinh", x), OPSET)
    options: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    file: Any = io.BytesIO()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        outputs = list(compute(*example.values()))
        warnings.simplefilter("ignore")
        if network is None:  # a framework's harmless checks of shapes warn too
            warnings.simplefilter("error", torch.jit.TracerWarning)  # the graph would hold for the example alone
        options |= {"input_names": list(example), "output_names": outputs, "opset_version": OPSET}
        options["dynamic_axes"] = {name: dict(each) for name, each in axes.items()} | {
            name: {0: "count"} for name in outputs
        }
        try:
            torch.onnx.export(
                _Graph(compute, score, *(() if network is None else [network])),
                tuple(example.values()),
                file,
                **options,
            )
        except (torch.jit.TracerWarning, torch.onnx.errors.OnnxExporterError) as error:
            subject = "One of the head's terms" if network is None else "The detector"
            remedy = "" if network is None else " Use `from_maps=True` (--from-maps)."
            raise OODError(f"{subject} cannot be exported: {str(error).partition('. ')[0]}.{remedy}") from error
    model = onnx.load_from_string(file.getvalue())
    own: dict[str, Any] = {
        "class_names": info.class_names,
        "taught_names": info.taught_names,
        "views": score.view_names,
    }
    own |= {"min_confidence": info.min_confidence, **(notes or {}), "false_alarm_rate": rate}
    onnx.helper.set_model_props(model, {key: msgspec.json.encode(value).decode() for key, value in own.items()})
    return model.SerializeToString()
