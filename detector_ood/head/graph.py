"""Tensor code as an ONNX graph, by running it once on symbols.

`torch.onnx.export` takes seconds, and `torch.fx` patches all modules while it traces, which would disturb a detector
on another thread. The few operations that scoring uses are spelt out here, and a graph takes milliseconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 17, 8


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, dtype: int, shape: Sequence[int | str]) -> Any:
        self._inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return Symbol(self, name)

    def node(self, kind: str, *operands: Any, outputs: int = 0, **attributes: Any) -> Any:
        """One symbol, or a list of `outputs` symbols."""
        names = [f"v{len(self._nodes)}_{index}" for index in range(outputs or 1)]
        self._nodes.append(helper.make_node(kind, list(map(self._name, operands)), names, **attributes))
        return [Symbol(self, name) for name in names] if outputs else Symbol(self, names[0])

    def _name(self, operand: Any) -> str:
        if isinstance(operand, Symbol):
            return operand.name
        values = operand.detach().numpy() if torch.is_tensor(operand) else np.array(operand)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        self._constants.append(numpy_helper.from_array(values, f"c{len(self._constants)}"))
        return self._constants[-1].name

    def model(self, outputs: Mapping[str, tuple[Any, int, Sequence[int | str]]]) -> onnx.ModelProto:
        """`outputs` gives each one's symbol, type and shape."""
        named = [helper.make_node("Identity", [symbol.name], [name]) for name, (symbol, _, _) in outputs.items()]
        declared = [helper.make_tensor_value_info(name, dtype, shape) for name, (_, dtype, shape) in outputs.items()]
        graph = helper.make_graph(self._nodes + named, "detector_ood", self._inputs, declared, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _operator(kind: str) -> Callable[..., Any]:
    def apply(self: "Symbol", *others: Any) -> Any:
        return self.graph.node(kind, self, *(float(each) if type(each) is int else each for each in others))

    return apply


class Symbol:
    """Stands for a tensor. Each operation on it adds a node to its graph."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_operator, ("Add", "Sub", "Mul", "Div", "MatMul"))
    __gt__, __ge__, __le__ = map(_operator, ("Greater", "GreaterOrEqual", "LessOrEqual"))
    relu, tanh, asinh, exp = map(_operator, ("Relu", "Tanh", "Asinh", "Exp"))
    log, sqrt, reciprocal = map(_operator, ("Log", "Sqrt", "Reciprocal"))

    def float(self) -> Any:
        return self.graph.node("Cast", self, to=TensorProto.FLOAT)

    def long(self) -> Any:
        return self.graph.node("Cast", self, to=TensorProto.INT64)

    def clamp(self, min: Any, max: Any) -> Any:
        return self.graph.node("Clip", self, min, max)

    def unsqueeze(self, dim: int) -> Any:
        return self.graph.node("Unsqueeze", self, [dim])

    def split(self, sizes: list[int], dim: int) -> Any:
        return self.graph.node("Split", self, sizes, axis=dim, outputs=len(sizes))

    def sum(self, dim: int, keepdim: bool = False) -> Any:
        return self.graph.node("ReduceSum", self, [dim], keepdims=int(keepdim))

    def amax(self, dim: int, keepdim: bool = False) -> Any:
        return self.graph.node("ReduceMax", self, axes=[dim], keepdims=int(keepdim))

    def logsumexp(self, dim: int) -> Any:
        top = self.amax(dim, keepdim=True)  # not every runtime's ReduceLogSumExp subtracts it
        return (self - top).exp().sum(dim).log() + top.sum(dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operands = args[0] if func is torch.cat else args
        node = next(each for each in operands if isinstance(each, Symbol)).graph.node
        if func is torch.cat:
            return node("Concat", *operands, axis=args[1])
        if func is torch.nn.functional.linear:
            return node("Gemm", *args, transB=1)
        if func is torch.index_select:
            return node("Gather", args[0], args[2], axis=args[1])
        if func is torch.nn.functional.softplus:
            return node("Softplus", *args)
        if func is torch.where:
            return node("Where", *args)
        return NotImplemented
