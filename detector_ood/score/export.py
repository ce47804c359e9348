"""The score as an ONNX file, by torch's own exporter."""

import inspect
import io
import warnings
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from detector_ood.core.errors import OODError, require
from detector_ood.core.scores import FIELDS
from detector_ood.flows import Flow
from detector_ood.score.info import HeadInfo
from detector_ood.score.score import Score

OPSET = 17  # the newest that TensorRT 8.6, and so JetPack 6.0, reads
_OUTPUTS = [*FIELDS, "view_parts"]


class _Graph(nn.Module):
    def __init__(self, score: Score, view_names: list[str], rate: float) -> None:
        super().__init__()
        self.score, self.view_names, self.rate = score, view_names, rate

    def forward(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, ...]:
        total, p_value, parts = self.score(dict(zip(self.view_names, views, strict=True)), labels)
        return total, p_value, p_value <= self.rate, parts


def as_onnx(score: Score, info: HeadInfo, rate: float) -> bytes:
    """Its inputs are the views and `labels`, for any number of boxes."""
    if any(isinstance(each, Flow) and each.spec.architecture == "nsf" for each in score.modules()):
        raise OODError("A spline flow cannot be exported. Fit with the architecture 'glow' or 'realnvp'.")
    onnx = require("onnx", extra="onnx")
    example = [torch.ones(3, size) for size in info.view_sizes.values()], torch.zeros(3, dtype=torch.long)
    inputs = [*info.view_sizes, "labels"]
    axes = {name: {0: "boxes"} for name in (*inputs, *_OUTPUTS)}
    model = onnx.load_from_string(_exported(_Graph(score, list(info.view_sizes), rate), example, inputs, axes))
    notes = {"class_names": info.class_names, "views": score.view_names, "false_alarm_rate": rate}
    onnx.helper.set_model_props(model, {key: msgspec.json.encode(value).decode() for key, value in notes.items()})
    return model.SerializeToString()


def _exported(module: nn.Module, example: tuple[Any, ...], inputs: list[str], axes: Mapping[str, Any]) -> bytes:
    """By the tracing exporter, the one that every supported torch has and that writes this opset."""
    torch.onnx.register_custom_op_symbolic("aten::asinh", lambda graph, x: graph.op("Asinh", x), OPSET)
    options: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    file: Any = io.BytesIO()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("error", torch.jit.TracerWarning)  # the graph would hold for the example alone
        names: dict[str, Any] = {"input_names": inputs, "output_names": _OUTPUTS, "dynamic_axes": axes}
        try:
            torch.onnx.export(module.eval(), example, file, opset_version=OPSET, **names, **options)
        except (torch.jit.TracerWarning, torch.onnx.errors.OnnxExporterError) as error:
            raise OODError(f"One of the head's terms cannot be exported: {str(error).partition('. ')[0]}.") from error
    return file.getvalue()
