"""The figures of docs/accuracy.md, from stored records: `python -m benchmarks.accuracy [BENCHMARK ...]`.

Test images are halved by their hash. Designs were chosen on the even half; this reports the odd half.
"""

import json
import logging
import sys
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from benchmarks.places import RUNS
from detector_ood import OODHead, Records, evaluate, fit_ood
from detector_ood.evaluation.summary import MethodFigures, Run, summarise
from detector_ood.recipe import Recipe, load_recipe
from detector_ood.records.matching import Outcome

BENCHMARKS = ("aquarium", "voc", "detr", "atss", "yolov7")
SEEDS = range(3)


def some_boxes(train: Records, per_class: int, seed: int) -> Records:
    random, correct = np.random.default_rng(seed), train.outcome == Outcome.CORRECT
    by_class = (np.flatnonzero(correct & (train.labels == label)) for label in np.unique(train.labels[correct]))
    return train[np.concatenate([random.permutation(rows)[:per_class] for rows in by_class])]


def ablations() -> dict[str, Recipe]:
    default = load_recipe("default")

    def swapped(new: str) -> Recipe:
        terms = {view: dict(each) for view, each in default.terms.items()}
        for each in terms.values():
            each[new] = each.get(new, 0) + each.pop("flow", 0)
        return msgspec.structs.replace(default, terms=terms)

    def without(view: str) -> Recipe:
        return load_recipe(default, [f"terms.{view}.{term}=0" for term in default.terms[view]])

    return {
        "flow replaced by a Gaussian": swapped("gaussian"),
        "flow replaced by neighbours": swapped("neighbour"),
        **{f"without {view}": without(view) for view in default.terms},
        "with head and neck too": load_recipe(default, ["terms.head.gaussian=1", "terms.neck.gaussian=1"]),
        "the recipe's weights, not learnt": load_recipe(default, ["learn="]),
        **{
            f"{view} alone, {term}": Recipe(terms={view: {term: 1}})
            for view in ("logits", "head", "neck", "backbone", "mid")
            for term in ("gaussian", "neighbour")
        },
    }


def measure(name: str) -> dict[str, dict[str, float]]:
    train, test = (Records.load(RUNS / name / split) for split in ("train", "test"))
    test = test[(test.image_ids[test.image] % 2 == 1) & np.isin(test.outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    familiar = Records.load(RUNS / name / "val") if (RUNS / name / "val").exists() else test
    familiar = familiar[familiar.outcome == Outcome.CORRECT]
    results: dict[str, dict[str, float]] = {}

    def keep(title: str, method: MethodFigures, **more: float) -> None:
        low, high = method.figures["auroc"].interval or (0, 0)
        results[title] = {key: each.mean for key, each in method.figures.items()} | {"low": low, "high": high, **more}
        print(name, title, {key: round(value, 3) for key, value in results[title].items()}, file=sys.stderr, flush=True)

    def score(title: str, heads: list[OODHead]) -> None:
        runs = [Run(head(test.views, test.labels).log_likelihood.numpy()) for head in heads]
        rate = np.mean([head(familiar.views, familiar.labels).is_ood.float().mean() for head in heads])
        keep(title, summarise(runs, test, 500), false_alarms=float(rate))

    keep("softmax", evaluate(test, resamples=500)["softmax"], **test.counts())
    unlabelled = replace(train, outcome=np.full_like(train.outcome, Outcome.UNLABELLED))
    for recipe in ("paper", "default", "encoder"):
        fit = partial(fit_ood, recipe=recipe)
        score(recipe, [fit(train, seed=seed) for seed in SEEDS])
        if recipe != "paper":
            for count in (100, 20):
                score(
                    f"{recipe}, {count} boxes a class",
                    [fit(some_boxes(train, count, seed), seed=seed) for seed in SEEDS],
                )
            score(f"{recipe}, no labels", [fit(unlabelled)])

    score("default, seed 0", [fit_ood(train)])
    for title, changed in ablations().items():
        score(title, [fit_ood(train, recipe=changed)])
    score("without size", [fit_ood(train.only(["backbone", "mid"]))])
    mistakes = (train.outcome == Outcome.MISCLASSIFIED) | ((train.outcome == Outcome.BACKGROUND) & (train.scores > 0.5))
    examples = replace(train, outcome=np.full_like(train.outcome, Outcome.UNKNOWN))[mistakes]
    score("weights from the detector's mistakes", [fit_ood(train, unknowns=examples)])
    return results


def table(results: dict[str, dict[str, dict[str, float]]], titles: list[str], cell: str) -> str:
    rows = [
        [title, *(cell.format_map({"false_alarms": np.nan} | each[title]) for each in results.values())]
        for title in titles
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["", *results], ["---"] * (len(results) + 1), *rows])


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)
    for name in names:
        (RUNS / name / "accuracy.json").write_text(json.dumps(measure(name)))
    paths = {name: RUNS / name / "accuracy.json" for name in BENCHMARKS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    titles = list(next(iter(results.values())))
    main_rows, ablation_rows = titles[: titles.index("default, seed 0")], titles[titles.index("default, seed 0") :]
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
