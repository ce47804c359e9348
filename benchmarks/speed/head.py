"""Scoring and fitting, against the same flows in plain normflows layers."""

import math
import os
import time
from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.speed.timing import compare, seconds
from detector_ood import OODHead
from detector_ood.core.recipe import load_recipe
from detector_ood.flows import fit_flow


def logits(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Like a softmax detector's: one class stands out, the rest is curved and of low rank, and rows add up to zero."""
    random = torch.Generator().manual_seed(size)
    means, mixing = torch.randn(size - 1, 12, generator=random), torch.randn(12, size, generator=random)
    labels = torch.randint(size - 1, (count,), generator=random)
    values = (means[labels] + torch.randn(count, 12, generator=random)).relu() @ mixing
    values[range(count), labels] += 4 + 3 * torch.randn(count, generator=random).abs()
    return values - values.mean(1, keepdim=True), labels


def scoring() -> Iterator[str]:
    """The paper's VOC model. Ours also gives the p-value and the flag."""
    points, labels = logits(100_000, 16)
    recipe = load_recipe("paper-voc", ["training.steps=60", "training.learning_rate=0.001"])
    head = OODHead.fit({"logits": points[:8000]}, labels[:8000], recipe=recipe)
    plain = torch.inference_mode()(head.score.sum.views[0].terms.likelihood.flow.score)
    for count in (10, 100, 1000, 100_000):
        jobs = partial(plain, points[:count]), partial(head, {"logits": points[:count]}, labels[:count])
        gap = (jobs[0]() - jobs[1]().log_likelihood).abs().max()
        result = compare(*jobs, 5 if count > 1000 else 15, max(200 // count, 1))
        yield f"{count:,} boxes: {result.speedup}; equal within {gap:.0e}"


def fitting() -> Iterator[str]:
    """The recipe `paper` against the paper's models and schedules, on one loss. FULL=voc,coco runs those to the end."""
    for name, count, size in (("voc", 18_000, 16), ("coco", 250_000, 51)):
        points, labels = logits(count + 16_000, size)
        train, held_out, test = zip(points.split([count, 8000, 8000]), labels.split([count, 8000, 8000]), strict=True)
        theirs = load_recipe(f"paper-{name}")
        ours = load_recipe("paper", [f"flow.beta={theirs.flow.beta}", f"flow.sigma={theirs.flow.sigma}"])
        noisy, results = (test[0] + theirs.flow.sigma * torch.randn_like(test[0]), test[1]), []
        steps = theirs.training.epochs * math.ceil(count / theirs.training.batch_size)
        for recipe in (ours, theirs):
            fit = partial(fit_flow, train, held_out, size - 1, recipe.flow)
            if recipe is ours or name in os.environ.get("FULL", ""):
                start = time.process_time()
                flow = fit(recipe.training)
                results.append((time.process_time() - start, f"held-out loss {flow.loss(*noisy):.4f}"))
            else:  # the difference of two short runs leaves out what does not grow with the steps
                short, long = (seconds(partial(fit, replace(recipe.training, steps=each))) for each in (20, 320))
                results.append(((long - short) / 300 * steps, "scaled from 300 steps"))
        (fast, our_note), (slow, their_note) = results
        yield f"{count:,} x {size}: {slow:.0f} s ({their_note}) -> {fast:.1f} s ({our_note}), {slow / fast:.0f}x"
