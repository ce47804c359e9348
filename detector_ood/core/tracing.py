"""Scoring follows the detector in Python, so a graph that is traced through it would hold for one image alone."""

import torch

from detector_ood.core.errors import OODError


def is_compiling() -> bool:
    return getattr(torch.compiler, "is_compiling", bool)()


def refusal() -> OODError:
    return OODError(
        "A wrapped model or a head cannot be traced, scripted or exported by torch: the graph would lose the flags, or "
        "keep those of the example. Use `model.export_onnx(path, example)` or `head.export_onnx(path)`."
    )


def refuse_tracing() -> None:
    if torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", bool)():
        raise refusal()
