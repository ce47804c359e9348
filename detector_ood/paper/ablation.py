"""One setting at a time, against accuracy, size and time (the supplement's Tables 7 to 9)."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import msgspec

from detector_ood.api.evaluate import FLOW, evaluate
from detector_ood.api.fit import fit_ood
from detector_ood.core.outputs import ABLATION, PICTURE
from detector_ood.core.recipe import Recipe, load_recipe
from detector_ood.records.records import Records
from detector_ood.reports.plots import as_png, panels, plain
from detector_ood.reports.tables import Table

SWEEPS = {
    "flow.beta": ["0.1", "1", "10", "30", "50"],
    "flow.sigma": ["0.01", "0.1", "0.5", "1", "5"],
    "flow.truncation": ["50", "100", "250", "500"],
    "flow.epsilon": ["0.001", "0.01", "0.05", "0.1", "0.5"],
    "flow.blocks": ["2", "4", "8", "16"],
    "flow.class_term": ["equation", "authors"],
}
_STYLES = {"AUROC": ".3f", "Same-class AUROC": ".3f", "Size, kB": ".0f", "Fit, s": ".1f", "Scoring, µs a box": ".1f"}


def _measure(train: Records, test: Records, recipe: Recipe, seed: int) -> list[float]:
    start = time.perf_counter()
    head = fit_ood(train, recipe=recipe, seed=seed)
    fitting = time.perf_counter() - start
    figures = evaluate(test, head, methods=(), resamples=0)[FLOW].figures
    start = time.perf_counter()
    head(test.views, test.labels)
    scoring = (time.perf_counter() - start) / len(test)
    with TemporaryDirectory() as folder:
        head.save(path := Path(folder, "flow.safetensors"))
        same_class = figures["same_class_auroc"].mean if "same_class_auroc" in figures else float("nan")
        return [figures["auroc"].mean, same_class, path.stat().st_size / 1e3, fitting, scoring * 1e6]


def ablation_table(
    train: Records, test: Records, recipe: Recipe, sweeps: Mapping[str, Sequence[str]], seeds: int, out: Path
) -> Table:
    """Writes `ablation.json` and `ablation.png`. The figures are for reading, not for choosing: they use test data."""
    recipes = {(key, value): load_recipe(recipe, [f"{key}={value}"]) for key in sweeps for value in sweeps[key]}
    results: dict[str, dict[str, dict[str, float]]] = {key: {} for key in sweeps}
    for (key, value), changed in recipes.items():
        runs = [_measure(train, test, changed, seed) for seed in range(seeds)]
        results[key][value] = dict(zip(_STYLES, map(mean, zip(*runs, strict=True)), strict=True))
    ABLATION.write(out / "ablation.json", msgspec.json.format(msgspec.json.encode(results)))

    plotted = ("AUROC", "Size, kB", "Fit, s")
    figure, axes = panels(len(plotted), len(results), 2.5, 1.9)
    for row, measure in zip(axes, plotted, strict=True):
        row[0].set_ylabel(measure)
        for panel, (key, by_value) in zip(row, results.items(), strict=True):
            panel.sharey(row[0]) if panel is not row[0] else None
            panel.plot(list(map(plain, by_value)), [each[measure] for each in by_value.values()], "o-")
            panel.set_xlabel(plain(key) if measure == plotted[-1] else "")
    PICTURE.write(out / "ablation.png", as_png(figure))
    rows = [
        [f"{key}={value}", *(format(results[key][value][name], style) for name, style in _STYLES.items())]
        for key, value in recipes
    ]
    return Table(f"Ablation of the recipe {recipe.name}", ["Setting", *_STYLES], rows)
