"""Fitting the model of one view."""

from collections.abc import Collection

import torch
from torch import Tensor

from detector_ood.fitting.boxes import Boxes, even_sample, folds_by_image
from detector_ood.flows import Flow, fit_flow
from detector_ood.head.terms import ViewModel, prepared
from detector_ood.recipe import Recipe

RANK = 256
PROTOTYPES = 3072  # with RANK, this bounds a checkpoint's size whatever the number of boxes
_MAX_ROWS = 40_000  # a covariance gains nothing from more
_SOFTNESS = 2.0


def fit_early_stopped(x: Tensor, boxes: Boxes, recipe: Recipe, seed: int, title: str) -> Flow:
    """A flow on `x`, one row for each of `boxes`, that stops by a seventh of their images."""
    held = folds_by_image(boxes, 7, seed) == 0
    _, labels = boxes.labels.unique(return_inverse=True)
    sets = (x[~held], labels[~held]), (x[held], labels[held])
    return fit_flow(*sets, int(labels.max()) + 1, recipe.flow, recipe.training, seed, title)


def _shrinkage(residuals: Tensor) -> float:
    """Ledoit and Wolf's weight for the mean variance."""
    count, size = residuals.shape
    gram = residuals.T @ residuals if count > size else residuals @ residuals.T  # both have the covariance's norm
    total, lengths = (gram.double() / count).square().sum(), residuals.square().sum(1).double()
    noise = (lengths.square().mean() - total) / count
    return float((noise / (total - lengths.mean() ** 2 / size)).nan_to_num(1).clamp(1e-4, 1))


def _leading_directions(x: Tensor) -> Tensor:
    """(D, R) orthonormal columns that about span the R leading principal axes. What they miss counts as residual."""
    if x.shape[1] <= RANK:
        return torch.eye(x.shape[1])
    basis = torch.randn(x.shape[1], RANK, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    return basis


def fit_view(view: str, boxes: Boxes, class_count: int, terms: Collection[str], recipe: Recipe, seed: int) -> ViewModel:
    """The labels of `boxes` are class indices below `class_count`. A class without boxes gets the overall mean."""
    boxes = (
        boxes[torch.from_numpy(even_sample(boxes.labels.numpy(), _MAX_ROWS, seed))] if len(boxes) > _MAX_ROWS else boxes
    )
    x, classes = prepared(view, boxes.views[view]), boxes.labels
    centre, counts = x.mean(0), classes.bincount(minlength=class_count + 1)
    x = x - centre
    means = torch.zeros(class_count + 1, x.shape[1]).index_add_(0, classes, x) / counts.clamp(min=1)[:, None]
    residuals = x - means[classes]
    spread_of_means = means * (counts / len(x)).sqrt()[:, None]

    leading = _leading_directions(x)
    inside, total_variance = (residuals @ leading).double(), residuals.square().sum(1).double().mean()
    variances, turn = torch.linalg.eigh(inside.T @ inside / len(x))
    axes = (leading @ turn.float()).T.to(torch.float16 if x.shape[1] > RANK else torch.float32)
    off_subspace = (total_variance - variances.sum()) / max(x.shape[1] - RANK, 1)
    variances = torch.cat([variances, off_subspace[None]]).clamp(min=0).float()
    mean_variance, shrinkage = max(float(total_variance) / x.shape[1], 1e-10), _shrinkage(residuals)
    shrunk = (1 - shrinkage) * variances + shrinkage * mean_variance

    scale = shrunk[:-1].rsqrt()
    _, strengths, directions = torch.linalg.svd(spread_of_means @ axes.float().T * scale, full_matrices=False)
    tensors = {
        "centre": centre,
        "axes": axes,
        "variances": shrunk,
        "soft_variances": variances + _SOFTNESS * mean_variance,
        "means": means @ axes.float().T,
        "between": directions * (strengths / (1 + strengths**2).sqrt())[:, None] * scale,
    }
    if "neighbour" in terms or "direction" in terms:
        chosen = torch.from_numpy(even_sample(classes.numpy(), PROTOTYPES, seed))
        prototypes = x[chosen] @ axes.float().T
        tensors |= {
            "prototypes": prototypes if view == "logits" else prototypes.half(),
            "prototype_classes": classes[chosen],
        }
    if "flow" not in terms:
        return ViewModel(tensors)
    offsets = (residuals @ axes.float().T * scale)[:, -recipe.subspace :]
    return ViewModel(tensors, fit_early_stopped(offsets, boxes, recipe, seed, f"Fitting {view}"))
