"""One method's figures: mean and spread over seeds, and intervals from resampling images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from detector_ood.evaluation.metrics import Ranking, auroc_by_class, same_class_auroc
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records


class Run(NamedTuple):
    """One seed's scores. Only a calibrated method also flags."""

    scores: np.ndarray
    flagged: np.ndarray | None = None


class Figure(Struct):
    mean: float
    spread: float  # the standard deviation over seeds
    interval: tuple[float, float] | None = None  # 95 %, of the mean


class ClassFigures(Struct):
    """Among the boxes that the detector gave one label."""

    name: str
    correct: int
    unknown: int
    auroc: float | None
    correct_flagged: float | None
    unknown_flagged: float | None


class MethodFigures(Struct):
    seeds: int
    figures: dict[str, Figure]
    classes: list[ClassFigures]

    def __getitem__(self, name: str) -> float:
        return self.figures[name].mean


def summarise(runs: Sequence[Run], test: Records, resamples: int) -> MethodFigures:
    """`test` holds the correct and the unknown boxes alone."""
    familiar = test.outcome == Outcome.CORRECT
    rankings = [Ranking(run.scores, familiar) for run in runs]
    by_class = [auroc_by_class(run.scores, familiar, test.labels) for run in runs]
    per_seed = [ranking.figures() for ranking in rankings]
    intervals = _intervals(rankings, familiar, test.image, resamples)
    for figures, run, classes in zip(per_seed, runs, by_class, strict=True):
        if (same_class := same_class_auroc(classes, familiar, test.labels)) is not None:
            figures["same_class_auroc"] = same_class
        if run.flagged is not None:
            figures["correct_flagged"] = run.flagged[familiar].mean()
            figures["unknown_passed"] = (~run.flagged[~familiar]).sum()
    values = {name: np.array([figures[name] for figures in per_seed], dtype=float) for name in per_seed[0]}
    summary = {
        name: Figure(float(each.mean()), float(each.std(ddof=1)) if len(runs) > 1 else 0.0, intervals.get(name))
        for name, each in values.items()
    }
    flags = [run.flagged for run in runs if run.flagged is not None]
    flagged = np.mean(flags, axis=0) if flags else None

    def class_figures(label: int) -> ClassFigures:
        kinds = [(test.labels == label) & kind for kind in (familiar, ~familiar)]
        auroc = float(np.mean([each[label] for each in by_class])) if label in by_class[0] else None
        rates = [float(flagged[rows].mean()) if flagged is not None and rows.any() else None for rows in kinds]
        return ClassFigures(test.detector.class_names[label], int(kinds[0].sum()), int(kinds[1].sum()), auroc, *rates)

    return MethodFigures(len(runs), summary, list(map(class_figures, np.unique(test.labels).tolist())))


def _intervals(
    rankings: Sequence[Ranking], familiar: np.ndarray, image: np.ndarray, resamples: int
) -> dict[str, tuple[float, float]]:
    """Whole images are drawn, since boxes of one image are alike. Every method sees the same draws."""
    random, (images, image) = np.random.default_rng(0), np.unique(image, return_inverse=True)
    has_kind = [np.bincount(image[kind], minlength=len(images)) for kind in (familiar, ~familiar)]
    drawn, names = [], list(rankings[0].figures())
    for _ in range(resamples):
        times = np.bincount(random.integers(len(images), size=len(images)), minlength=len(images)).astype(float)
        if all(times @ counts for counts in has_kind):
            weights = times[image]
            drawn.append(np.mean([list(ranking.figures(weights).values()) for ranking in rankings], axis=0))
    if not drawn:
        return {}
    lows, highs = np.quantile(drawn, [0.025, 0.975], axis=0).tolist()
    return dict(zip(names, zip(lows, highs, strict=True), strict=True))
