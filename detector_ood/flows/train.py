"""Fitting one flow: seeded, with early stopping."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import trange

from detector_ood.core.flow_spec import FlowSpec, TrainingSpec
from detector_ood.flows.bases import Resampled
from detector_ood.flows.flow import Flow

_QUICKEST_ADAM: dict[str, Any] = {"fused" if torch.__version__ >= "2.4" else "foreach": True}
_CHECKS = 20
_MAX_HELD_OUT = 8192


def _batches(count: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count).split(min(size, count))[: max(count // size, 1)]


def _noise_level(data: Tensor, spec: FlowSpec) -> float:
    """The IB loss's sigma. Every loss gets a little, or the density would grow without bound on a constant column."""
    least = 1e-3 * (data.std(0, correction=0).mean().item() or 1)
    return max(spec.sigma if spec.loss == "ib" else 0, least)


def fit_flow(
    train: tuple[Tensor, Tensor],
    held_out: tuple[Tensor, Tensor],
    classes: int,
    spec: FlowSpec,
    training: TrainingSpec,
    seed: int = 0,
    title: str = "Fitting",
) -> Flow:
    """The flow with the lowest loss on `held_out`, in evaluation mode and with its Z estimated.

    Both sets are (N, D) vectors and their (N,) labels. The caller's random state is left as it was.
    """
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(seed)
        data, labels = (each.detach().clone() for each in train)
        noise = _noise_level(data, spec)
        flow = Flow(data.shape[1], classes, spec)
        flow.whitening.fit(data, noise)
        rows = torch.randperm(len(held_out[0]))[:_MAX_HELD_OUT]
        check = held_out[0][rows] + noise * torch.randn(len(rows), flow.size), held_out[1][rows]
        if any(parameter.requires_grad for parameter in flow.parameters()):
            _optimise(flow, data, labels, noise, check, training, title)
        flow.eval().requires_grad_(False)
        if isinstance(flow.base, Resampled):
            flow.base.estimate_z(spec.z_error)
        return flow


@torch.no_grad()
def _held_out_loss(flow: Flow, check: tuple[Tensor, Tensor]) -> float:
    flow.eval()
    if isinstance(flow.base, Resampled):  # the running mean lags, and a loss that used it would reward the lag
        flow.base.estimate_z(relative_error=0.1)
    loss = flow.loss(*check).item()
    flow.train()
    return loss


def _optimise(
    flow: Flow, data: Tensor, labels: Tensor, noise: float, check: tuple[Tensor, Tensor], spec: TrainingSpec, title: str
) -> None:
    steps = min(spec.steps, spec.epochs * math.ceil(len(data) / spec.batch_size))
    parameters = list(flow.parameters())
    optimizer = (
        torch.optim.Adam(parameters, spec.learning_rate, betas=(0.9, 0.99), **_QUICKEST_ADAM)
        if spec.optimizer == "adam"
        else torch.optim.Adamax(parameters, spec.learning_rate, foreach=True)
    )
    best_loss, best_step, best_state = _held_out_loss(flow, check), 0, copy.deepcopy(flow.state_dict())
    batches = _batches(len(data), spec.batch_size)
    with trange(1, steps + 1, desc=title, unit="step", leave=False, disable=None) as progress:
        for step in progress:
            if spec.schedule == "cosine":
                rise, fall = 20 * step / steps, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps)
                optimizer.param_groups[0]["lr"] = spec.learning_rate * min(rise, fall)
            rows = next(batches)
            loss = flow.loss(data[rows] + noise * torch.randn(len(rows), flow.size), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            if nn.utils.clip_grad_norm_(parameters, 10, foreach=True).isfinite():
                optimizer.step()
            if step % max(steps // _CHECKS, 1) == 0 or step == steps:
                if (held_out_loss := _held_out_loss(flow, check)) < best_loss:
                    best_loss, best_step, best_state = held_out_loss, step, copy.deepcopy(flow.state_dict())
                    progress.set_postfix(held_out_loss=best_loss)
                elif step - best_step >= spec.patience * steps:
                    break
    flow.load_state_dict(best_state)
