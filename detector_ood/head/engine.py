"""A head's whole computation, written once, and run as one ONNX graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor

from detector_ood.head.calibration import Calibration
from detector_ood.head.density import Parts
from detector_ood.head.graph import Graph

LOWEST = -1e30  # the log-likelihood of a box whose views are not finite, or so far out that the density underflows
_CHUNK = 512  # rows whose activations stay in the cache


def score(
    parts: Parts, calibration: Calibration, views: Mapping[str, Tensor], labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-likelihoods, p-values and the views' parts. It works on tensors and on a graph's symbols alike."""
    labels = labels.clamp(0, len(calibration.groups) - 1)
    by_view = parts(views, labels)
    total = by_view.sum(1)
    for view in views.values():
        total = total + view.sum(1) * 0  # carries a NaN past the maxima, which may drop it
    total = torch.where(total > LOWEST, total, LOWEST)
    return total, calibration(total, labels), by_view


def as_onnx(parts: Parts, calibration: Calibration, view_sizes: Mapping[str, int], rate: float) -> onnx.ModelProto:
    graph = Graph()
    views = {name: graph.input(name, TensorProto.FLOAT, ["boxes", size]) for name, size in view_sizes.items()}
    total, p_value, by_view = score(parts, calibration, views, graph.input("labels", TensorProto.INT64, ["boxes"]))
    return graph.model(
        {
            "ood_log_likelihood": (total, TensorProto.FLOAT, ["boxes"]),
            "ood_p_value": (p_value, TensorProto.FLOAT, ["boxes"]),
            "is_ood": (p_value <= rate, TensorProto.BOOL, ["boxes"]),
            "view_parts": (by_view, TensorProto.FLOAT, ["boxes", "views"]),
        }
    )


class Engine:
    """One thread of ONNX Runtime: for a few boxes, waking more would cost more than the work."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options: Any = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # both would grow with each new box count
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._session._model_bytes = None  # a second copy of the weights, kept only for changing provider

    def __call__(self, views: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, ...]:
        inputs = {name: view.numpy() for name, view in views.items()} | {"labels": labels.numpy()}
        names = ["ood_log_likelihood", "ood_p_value", "view_parts"]
        if len(labels) <= _CHUNK:
            return tuple(map(torch.from_numpy, self._session.run(names, inputs)))
        chunks = [
            self._session.run(names, {name: values[start : start + _CHUNK] for name, values in inputs.items()})
            for start in range(0, len(labels), _CHUNK)
        ]
        return tuple(torch.from_numpy(np.concatenate(column)) for column in zip(*chunks, strict=True))
