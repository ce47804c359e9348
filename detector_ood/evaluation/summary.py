"""One method's figures: mean and spread over seeds, and intervals from resampling images."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from detector_ood.evaluation.metrics import Ranking, auroc_by_class, check_both_kinds, same_class_auroc
from detector_ood.evaluation.open_set import Caught, Outcomes, WithinPhoto, flag_figures
from detector_ood.records.matching import Outcome


class Run(NamedTuple):
    """One seed's scores. Only a calibrated method also flags."""

    scores: np.ndarray
    flagged: np.ndarray | None = None

    def of(self, rows: np.ndarray) -> "Run":
        return Run(self.scores[rows], None if self.flagged is None else self.flagged[rows])


class Figure(Struct):
    mean: float
    spread: float  # the standard deviation over seeds
    interval: tuple[float, float] | None = None  # 95 %, of the mean


class ClassFigures(Struct):
    """Among the boxes that the detector gave one label."""

    name: str
    correct: int
    unknown: int
    caught: float | None
    auroc: float | None
    correct_flagged: float | None
    unknown_flagged: float | None


class MethodFigures(Struct):
    seeds: int
    figures: dict[str, Figure]
    classes: list[ClassFigures]

    def __getitem__(self, name: str) -> float:
        return self.figures[name].mean


def counted_rows(outcome: np.ndarray) -> np.ndarray:
    return np.isin(outcome, (Outcome.CORRECT, Outcome.UNKNOWN))


class _Prepared:
    """One run on the correct and the unknown boxes, sorted once for all resamplings."""

    def __init__(self, run: Run, familiar: np.ndarray, labels: np.ndarray, image: np.ndarray) -> None:
        self.run, self.familiar, self.ranking = run, familiar, Ranking(run.scores, familiar)
        self.caught, self.within_photo = Caught(run.scores, familiar, labels), WithinPhoto(run.scores, familiar, image)
        self.aurocs = auroc_by_class(run.scores, familiar, labels)

    def figures(self, weights: np.ndarray | None = None) -> dict[str, float]:
        figures = {"caught": self.caught.share(weights), "within_photo_auroc": self.within_photo.auroc(weights)}
        if self.run.flagged is not None:
            for name, rows in (("unknown_flagged", ~self.familiar), ("correct_flagged", self.familiar)):
                figures[name] = np.average(self.run.flagged[rows], weights=None if weights is None else weights[rows])
        return self.ranking.figures(weights) | figures


def summarise(runs: Sequence[Run], test: Outcomes, class_names: Sequence[str], resamples: int) -> MethodFigures:
    """A figure that these boxes cannot give, such as one within photos where none has both kinds, is left out."""
    counted = counted_rows(test.outcome)
    familiar, labels, image = test.outcome[counted] == Outcome.CORRECT, test.labels[counted], test.image[counted]
    check_both_kinds(familiar)
    prepared = [_Prepared(run.of(counted), familiar, labels, image) for run in runs]
    per_seed = [
        each.figures()
        | {"same_class_auroc": same_class_auroc(each.aurocs, familiar, labels)}
        | ({} if run.flagged is None else flag_figures(run.flagged, test))
        for each, run in zip(prepared, runs, strict=True)
    ]
    values = {name: np.array([figures[name] for figures in per_seed], dtype=float) for name in per_seed[0]}
    intervals = _intervals(prepared, familiar, image, resamples)
    summary = {
        name: Figure(float(each.mean()), float(each.std(ddof=1)) if len(runs) > 1 else 0.0, intervals.get(name))
        for name, each in values.items()
        if not np.isnan(each).any()
    }
    flags = [each.run.flagged for each in prepared if each.run.flagged is not None]
    flagged, catches = np.mean(flags, axis=0) if flags else None, [each.caught.counts() for each in prepared]

    def class_figures(label: int) -> ClassFigures:
        correct, unknown = ((labels == label) & kind for kind in (familiar, ~familiar))
        return ClassFigures(
            class_names[label],
            int(correct.sum()),
            int(unknown.sum()),
            _mean([each[label][0] / each[label][1] for each in catches if label in each]),
            _mean([each.aurocs[label] for each in prepared if label in each.aurocs]),
            *(None if flagged is None else _mean(flagged[rows]) for rows in (correct, unknown)),
        )

    return MethodFigures(len(runs), summary, list(map(class_figures, np.unique(labels).tolist())))


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None


def _intervals(
    prepared: Sequence[_Prepared], familiar: np.ndarray, image: np.ndarray, resamples: int
) -> dict[str, tuple[float, float]]:
    """Whole images are drawn, since boxes of one image are alike. Every method sees the same draws."""
    random, (images, image) = np.random.default_rng(0), np.unique(image, return_inverse=True)
    has_kind = [np.bincount(image[kind], minlength=len(images)) for kind in (familiar, ~familiar)]
    drawn = defaultdict(list)
    for _ in range(resamples):
        times = np.bincount(random.integers(len(images), size=len(images)), minlength=len(images)).astype(float)
        if all(times @ counts for counts in has_kind):
            weights = times[image]
            per_seed = [each.figures(weights) for each in prepared]
            for name in per_seed[0]:
                if not np.isnan(mean := np.mean([figures[name] for figures in per_seed])):
                    drawn[name].append(mean)
    return {name: tuple(np.quantile(values, [0.025, 0.975]).tolist()) for name, values in drawn.items()}
