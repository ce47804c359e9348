"""The figures of docs/accuracy.md, from stored records: `python -m benchmarks.accuracy [BENCHMARK ...]`.

Test images are halved by their hash. Designs were chosen on the even half; this reports the odd half.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from benchmarks.places import RUNS
from detector_ood import OODHead, Records, fit_ood
from detector_ood.core.files import write_whole
from detector_ood.core.recipe import Recipe, load_recipe
from detector_ood.evaluation.summary import Run, summarise
from detector_ood.records.matching import Outcome

BENCHMARKS = ("aquarium", "voc", "detr", "atss", "yolov7")
SEEDS = range(3)
Fit = Callable[..., OODHead]


def some_boxes(train: Records, per_class: int, seed: int) -> Records:
    random, correct = np.random.default_rng(seed), train.outcome == Outcome.CORRECT
    by_class = (np.flatnonzero(correct & (train.labels == label)) for label in np.unique(train.labels[correct]))
    return train[np.concatenate([random.permutation(rows)[:per_class] for rows in by_class])]


def ablations(train: Records) -> dict[str, Fit]:
    """After the first three rows, each changes the Gaussian form, which fits many times faster."""
    default = load_recipe("default")

    def swapped(new: str) -> Recipe:
        terms = {view: dict(each) for view, each in default.terms.items()}
        for each in terms.values():
            each[new] = each.get(new, 0) + each.pop("flow", 0)
        return msgspec.structs.replace(default, terms=terms)

    gaussian = swapped("gaussian")
    recipes = {
        "default, seed 0": default,
        "flow replaced by neighbours": swapped("neighbour"),
        "flow replaced by a Gaussian": gaussian,
        **{
            f"... and without {view}": load_recipe(gaussian, [f"terms.{view}.{term}=0" for term in terms])
            for view, terms in gaussian.terms.items()
        },
        "... with head and neck too": load_recipe(gaussian, ["terms.head.gaussian=1", "terms.neck.gaussian=1"]),
        "... with the recipe's weights, not learnt": load_recipe(gaussian, ["learn="]),
    }
    mistakes = (train.outcome == Outcome.MISCLASSIFIED) | ((train.outcome == Outcome.BACKGROUND) & (train.scores > 0.5))
    examples = replace(train, outcome=np.full_like(train.outcome, Outcome.UNKNOWN))[mistakes]
    return {
        **{title: partial(fit_ood, train, recipe=recipe) for title, recipe in recipes.items()},
        "... with weights from the detector's mistakes": partial(fit_ood, train, recipe=gaussian, unknowns=examples),
        "... without size": partial(fit_ood, train.only(["backbone", "mid"]), recipe=gaussian),
        **{
            f"{view} alone, {term}": partial(fit_ood, train, recipe=Recipe(terms={view: {term: 1}}))
            for view in ("logits", "head", "neck", "backbone", "mid")
            for term in ("gaussian", "neighbour")
        },
    }


def fits(train: Records) -> Iterator[tuple[str, Fit, range]]:
    def few(count: int, recipe: str, seed: int) -> OODHead:
        return fit_ood(some_boxes(train, count, seed), recipe=recipe, seed=seed)

    unlabelled = replace(train, outcome=np.full_like(train.outcome, Outcome.UNLABELLED))
    for recipe in ("paper", "default", "encoder"):
        yield recipe, partial(fit_ood, train, recipe=recipe), SEEDS
        if recipe != "paper":
            yield from ((f"{recipe}, {count} boxes a class", partial(few, count, recipe), SEEDS) for count in (100, 20))
            yield f"{recipe}, no labels", partial(fit_ood, unlabelled, recipe=recipe), range(1)
    yield from ((title, fit, range(1)) for title, fit in ablations(train).items())


def measure(name: str) -> None:
    """Add the rows that the benchmark's `accuracy.json` lacks. Delete that file to measure anew."""
    train, test = (Records.load(RUNS / name / split) for split in ("train", "test"))
    test = test[(test.image_ids[test.image] % 2 == 1) & np.isin(test.outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    familiar = Records.load(RUNS / name / "val") if (RUNS / name / "val").exists() else test
    familiar = familiar[familiar.outcome == Outcome.CORRECT]
    path = RUNS / name / "accuracy.json"
    results = json.loads(path.read_text()) if path.exists() else {}

    def keep(title: str, scores: list[np.ndarray], **more: float) -> None:
        figures = summarise(list(map(Run, scores)), test, resamples=500).figures
        low, high = figures["auroc"].interval or (0, 0)
        results[title] = {key: each.mean for key, each in figures.items()} | {"low": low, "high": high, **more}
        write_whole(path, json.dumps(results))

    keep("softmax", [test.scores], **test.counts())
    for title, fit, seeds in fits(train):
        if title not in results:
            heads = [fit(seed=seed) for seed in seeds]
            rate = np.mean([head(familiar.views, familiar.labels).is_ood.float().mean() for head in heads])
            scores = [head(test.views, test.labels).log_likelihood.numpy() for head in heads]
            keep(title, scores, false_alarms=float(rate))
            if title == "default":
                keep("default, seed 0", scores[:1])


def table(results: dict[str, dict[str, dict[str, float]]], titles: list[str], cell: str) -> str:
    rows = [
        [title, *(cell.format_map({"false_alarms": np.nan} | each[title]) for each in results.values())]
        for title in titles
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["", *results], ["---"] * (len(results) + 1), *rows])


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)
    for name in names:
        measure(name)
    paths = {name: RUNS / name / "accuracy.json" for name in BENCHMARKS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    titles = list(next(iter(results.values())))
    main_rows = [title for title in titles if title.startswith(("softmax", "paper", "default", "encoder"))]
    main_rows.remove("default, seed 0")
    ablation_rows = [title for title in titles if title not in main_rows]
    for heading, rows, cell in (
        ("Boxes", ["softmax"], "{correct} correct, {unknown} unknown"),
        ("AUROC (interval) / TPR at 5 % FPR", main_rows, "{auroc:.3f} ({low:.2f}-{high:.2f}) / {tpr_at_5_fpr:.0%}"),
        ("Same-class AUROC", main_rows, "{same_class_auroc:.3f}"),
        ("Familiar held-out boxes flagged at 0.05", main_rows[1:], "{false_alarms:.1%}"),
        ("Ablation", ablation_rows, "{auroc:.3f}"),
    ):
        print(f"\n{heading}\n\n{table(results, rows, cell)}")


if __name__ == "__main__":
    main(sys.argv[1:])
