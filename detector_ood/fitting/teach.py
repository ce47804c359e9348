"""From a head's memory and some judged boxes to a lesson, and the calibration that goes with it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from detector_ood.core.boxes import Boxes
from detector_ood.core.views import LOGITS, view
from detector_ood.fitting.calibrate import Scored, calibration, own_group
from detector_ood.score.lesson import Lesson, change
from detector_ood.score.memory import FAMILIAR, Examples, Memory
from detector_ood.score.score import Score
from detector_ood.terms.parts.term import squares

_FOLDS, _NEWTON_STEPS = 4, 7
_MAX_NEGATIVES, _MAX_POSITIVES = 450, 250  # of one regression
_RIDGE = 0.0005
_DAMPED_AXES, _DAMPING = 32, 0.01
_NEVER = -30.0  # the leaning where there is no example of a kind


def metric(memory: Memory, view_sizes: dict[str, int]) -> tuple[Tensor, Tensor]:
    """The centre and scale under which familiar boxes have about unit length, most of it from the features."""
    features, scales = memory.features, []
    for name, variances in zip(view_sizes, features.var(0).split(list(view_sizes.values())), strict=True):
        scale = (variances + variances.mean() + 1e-12).rsqrt()
        weight = 1 if view(name).by_direction else 0.5 if name == LOGITS else 0.2
        scales.append(weight * scale / (variances @ scale.square() + 1e-3).sqrt())
    scale = torch.cat(scales)
    return features.mean(0), scale / (features.var(0) @ scale.square()).sqrt().clamp(min=1e-3)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def taught_score(score: Score, memory: Memory, examples: Examples, view_sizes: dict[str, int]) -> Score:
    """`score` with a lesson from all the examples, in place of any earlier one."""
    centre, scale = metric(memory, view_sizes)
    familiar, judged = ((each.float() - centre) * scale for each in (memory.features, examples.features))
    unknown, fine = judged[examples.names != FAMILIAR], judged[examples.names == FAMILIAR]
    damping = _Damping(familiar)
    folds = _folds(memory)
    leanings, fits = torch.zeros(len(memory), 2), []
    for fold in folds.unique():
        others = damping(_some(familiar[folds != fold], _MAX_NEGATIVES, int(fold)))
        kinds = [damping(_some(each, _MAX_POSITIVES, int(fold))) for each in (unknown, fine)]
        fit = torch.stack([_logistic(own, others, rival) for own, rival in (kinds, kinds[::-1])])
        fit[:, :-1] = damping(fit[:, :-1])
        leanings[folds == fold] = familiar[folds == fold] @ fit[:, :-1].T + fit[:, -1]
        fits.append(fit)
    fit = torch.stack(fits).mean(0)
    if len(unknown):
        mean, deviation = leanings[:, 0].mean(), leanings[:, 0].std().clamp(min=1e-6)
        fit[0, -1] -= mean
        fit[0], leanings[:, 0] = fit[0] / deviation, (leanings[:, 0] - mean) / deviation

    low, typical = memory.scores.quantile(torch.tensor([0.05, 0.5]))
    weight = (typical - low).clamp(min=1e-3) / 2  # about the scores' standard deviation, but safe from their long tail
    own, free = (each + change(each, leanings, weight, typical) for each in (memory.scores, memory.class_free_scores))
    reaches = torch.zeros(len(score.is_covered)).index_fill_(0, torch.cat([memory.labels, examples.labels]), 1)
    lesson = Lesson(list(view_sizes))
    lesson.keep(
        centre=centre,
        scale=scale,
        directions=fit[:, :-1],
        biases=fit[:, -1],
        reaches=reaches.maximum(score.is_covered.float()),
        levels=torch.stack([weight, typical, own.min().minimum(free.min()) * 1.01 - 2 * weight]),
        examples=judged.half(),
        names=examples.names,
    )
    class_free = None if score.fallback is None else Scored(free, memory.labels)
    p_values = calibration(Scored(own, memory.labels), class_free, own_group(score, memory.labels))
    return Score(score.sum, score.fallback, p_values, score.relief, lesson)


def _folds(memory: Memory) -> Tensor:
    by_row = Boxes({}, memory.labels, memory.groups).one_image_dominates
    return (torch.arange(len(memory)) if by_row else memory.groups) % _FOLDS


def _some(rows: Tensor, most: int, seed: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:most]]


class _Damping:
    """Shrinks the few directions in which familiar boxes differ most, where a handful of examples would mislead."""

    def __init__(self, familiar: Tensor) -> None:
        sample = _some(familiar, _MAX_NEGATIVES, 0)
        variances, mixtures = (each[..., -_DAMPED_AXES:] for each in torch.linalg.eigh(sample @ sample.T / len(sample)))
        self.axes = torch.nn.functional.normalize(mixtures.T @ sample, eps=1e-4)
        self.removed = 1 - (_DAMPING / (_DAMPING + variances.relu())).sqrt()
        self.gain = torch.tensor(1.0)
        self.gain = squares(self(sample)).mean().clamp(min=1e-6).rsqrt()

    def __call__(self, x: Tensor) -> Tensor:
        return self.gain * (x - (x @ self.axes.T * self.removed) @ self.axes)


def _logistic(positives: Tensor, familiar: Tensor, rivals: Tensor) -> Tensor:
    """(D + 1,) a direction and a bias. Newton's method in the dual form, since there are fewer boxes than features."""
    if not len(positives):
        return pad(torch.zeros(positives.shape[1]), (0, 1), value=_NEVER)
    x = pad(torch.cat([positives, familiar, rivals]), (0, 1), value=1)
    totals = (positives, 1.0), (familiar, 1.0), (rivals, 0.3)
    weights = torch.cat([torch.full((len(each),), total / max(len(each), 1)) for each, total in totals]).double()
    gram, targets = (x @ x.T).double(), (torch.arange(len(x)) < len(positives)).double()
    mixture = torch.zeros(len(x), dtype=torch.double)
    for _ in range(_NEWTON_STEPS):
        logits = gram @ mixture
        curvature = (logits.sigmoid() * (-logits).sigmoid()).clamp(min=1e-6)
        system = gram + (_RIDGE / (weights * curvature)).diag()
        mixture = torch.linalg.solve(system, logits + (targets - logits.sigmoid()) / curvature)
    return mixture.float() @ x
