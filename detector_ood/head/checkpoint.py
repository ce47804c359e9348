"""A head as one safetensors file with JSON metadata. Nothing in it is code."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from detector_ood.errors import OODError
from detector_ood.files import MIB, StrPath, write_whole
from detector_ood.flows import Flow, FlowSpec
from detector_ood.head.calibration import Calibration
from detector_ood.head.density import Density, FlowDensity, Standardiser, TermDensity
from detector_ood.head.info import FORMAT_VERSION, HeadInfo
from detector_ood.head.terms import ViewModel
from detector_ood.versions import decode_versioned

MAX_CHECKPOINT_BYTES = 1024 * MIB
_KEY = "detector_ood"


class Checkpoint(NamedTuple):
    info: HeadInfo
    density: Density
    calibration: Calibration
    fit_images: Tensor  # hashes, so that evaluation can refuse them
    site_images: Tensor  # those of a later calibration


class _Layout(msgspec.Struct):
    terms: dict[str, list[str]]
    flow_shapes: dict[str, tuple[int, int]]  # by view: dimensions and classes
    checksum: str


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}/"): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    check_replaceable(path)
    density = checkpoint.density
    tensors = {"fit_images": checkpoint.fit_images, "site_images": checkpoint.site_images}
    tensors |= _under("calibration", asdict(checkpoint.calibration))
    if isinstance(density, FlowDensity):
        flows, terms = {density.view: density.flow}, {}
    else:
        flows = {view: model.flow for view, model in density.models.items() if model.flow}
        terms = {view: list(names) for view, names in density.terms.items()}
        tensors |= {"classes": density.classes, "weights": density.weights}
        tensors |= _under("standardiser", asdict(density.standardiser))
        for view, model in density.models.items():
            tensors |= _under(f"views/{view}", model.tensors)
    for view, flow in flows.items():
        tensors |= _under(f"flows/{view}", flow.state_dict())
    layout = _Layout(terms, {view: (flow.size, flow.classes) for view, flow in flows.items()}, _checksum(tensors))
    metadata = {_KEY: msgspec.json.encode(checkpoint.info).decode(), "layout": msgspec.json.encode(layout).decode()}
    write_whole(path, save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata))


def check_replaceable(path: StrPath) -> None:
    """A flow may replace a flow, but not a detector's weights, which have the same suffix."""
    if Path(path).is_file():
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            if _KEY not in (file.metadata() or {}):
                raise OODError(f"{path} holds weights that are not a flow, and would be lost. Choose another path.")


def read_checkpoint(location: StrPath) -> Checkpoint:
    path = Path(location)
    if not path.is_file():
        raise OODError(
            f"The checkpoint {path} does not exist. Check the path, or make one with `fit_ood` or `detector-ood fit`."
        )
    if path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise OODError(f"{path} is larger than any flow ({MAX_CHECKPOINT_BYTES // MIB:,} MiB). Check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise OODError(f"{path} is not a flow; it may be a detector's weights. Give the file that `fit` wrote.")
            info = decode_versioned(metadata[_KEY], HeadInfo, FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        layout = msgspec.json.decode(metadata["layout"], type=_Layout)
        if layout.checksum != _checksum(tensors):
            raise ValueError("its checksum does not match")
        density = _density(info, layout, tensors)
        calibration = Calibration(**_below("calibration", tensors))
        return Checkpoint(info, density, calibration, tensors["fit_images"], tensors["site_images"])
    except OODError:
        raise
    except (SafetensorError, msgspec.DecodeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise OODError(
            f"{path} is truncated, damaged or not a checkpoint ({cause}). Copy it again, or refit."
        ) from error


def _flow(size: int, classes: int, spec: FlowSpec, state: Mapping[str, Tensor]) -> Flow:
    if state["whitening.matrix"].shape != (size, size) or classes > sum(map(Tensor.numel, state.values())):
        raise ValueError("the flow's tensors do not have the stated sizes")
    with torch.random.fork_rng([]):  # layers draw initial values, which must not move the caller's random state
        flow = Flow(size, classes, spec)
    flow.load_state_dict(state)
    return flow.eval().requires_grad_(False)


def _density(info: HeadInfo, layout: _Layout, tensors: Mapping[str, Tensor]) -> Density:
    shapes = layout.flow_shapes.items()
    flows = {view: _flow(*shape, info.recipe.flow, _below(f"flows/{view}", tensors)) for view, shape in shapes}
    if not layout.terms:
        return FlowDensity(info.recipe.view, flows[info.recipe.view])
    models = {view: ViewModel(_below(f"views/{view}", tensors), flows.get(view)) for view in layout.terms}
    standardiser = Standardiser(**_below("standardiser", tensors))
    return TermDensity(layout.terms, models, tensors["classes"], standardiser, tensors["weights"])
