"""Running a graph where no torch is."""

import json
import subprocess
import sys

import numpy as np

from tests.support import framework

# The operators of opset 17 that TensorRT's ONNX parser lists as supported, as far as these graphs use them.
TENSORRT = """
Abs Add And ArgMax ArgMin Asinh Atan AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape
Conv ConvTranspose Cos CumSum Div Einsum Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm
GlobalAveragePool Greater GreaterOrEqual GridSample Identity If InstanceNormalization IsInf IsNaN LayerNormalization
LeakyRelu Less LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or PRelu Pad Pow Range
Reciprocal ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RoiAlign
ScatterElements ScatterND Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile TopK Transpose
Unsqueeze Where Xor
"""
_PROGRAM = """
import sys; sys.modules["torch"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sys.argv[2:]:
    outputs = session.run(None, dict(numpy.load(path)))
    numpy.savez(path, **{each.name: values for each, values in zip(session.get_outputs(), outputs)})
"""


def outputs_of(path, *calls):
    """And on the way, checks the graph's operators."""
    model = framework("onnx").load(path)
    others = {node.op_type for node in model.graph.node} - set(TENSORRT.split())
    assert not others, others
    files = [path.with_name(f"call{index}.npz") for index in range(len(calls))]
    for file, inputs in zip(files, calls, strict=True):
        np.savez(file, **{name: np.asarray(values) for name, values in inputs.items()})
    done = subprocess.run([sys.executable, "-c", _PROGRAM, path, *files], capture_output=True, text=True)
    assert not done.returncode, done.stderr.splitlines()[-1:]
    return [dict(np.load(file)) for file in files]


def notes_of(path):
    return {each.key: json.loads(each.value) for each in framework("onnx").load(path).metadata_props}


def assert_same(graph, images):
    """`images` has the wrapped model's boxes, scores, labels and fields for each image."""
    assert graph["image"].tolist() == [index for index, each in enumerate(images) for _ in each["scores"]]
    for index, each in enumerate(images):
        if len(each["scores"]):
            own = {name: values[graph["image"] == index] for name, values in graph.items()}
            gaps = abs(np.asarray(each["boxes"])[:, None] - own["boxes"]).max(2) + 9 * (
                np.asarray(each["labels"])[:, None] != own["labels"]
            )
            rows = gaps.argmin(1)
            expected = {name: np.asarray(each[name]) for name in ("scores", "ood_log_likelihood", "ood_p_value")}
            agree = (gaps.min(1) < 0.1) & (abs(own["scores"][rows] - expected["scores"]) < 1e-3)
            agree &= np.isclose(own["ood_log_likelihood"][rows], expected["ood_log_likelihood"], 0.01, 0.02)
            agree &= abs(own["ood_p_value"][rows] - expected["ood_p_value"]) <= each.get("step", 0.01)
            assert agree.mean() >= each.get("share", 1), (gaps.min(1), agree)
