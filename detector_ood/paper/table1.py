"""Running the toy experiments: Table 1, the mass on the bridges, and the figures of the densities."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

import msgspec
import torch

from detector_ood.core.errors import OODError, listing
from detector_ood.core.outputs import PICTURE, TOY_FIGURES
from detector_ood.flows.bases import Resampled
from detector_ood.paper.toy import CELLS, EXTENT, PUBLISHED, TARGETS, ToyFit, fit_toy, grid
from detector_ood.reports.plots import as_png, panels
from detector_ood.reports.tables import Table

MODELS = ("realnvp:gaussian", "realnvp:rsb", *(":".join(model) for model in PUBLISHED))


def toy_tables(models: Sequence[str], seeds: int, settings: list[str], out: Path) -> list[Table]:
    """Fit each `architecture:variant` on each target. Writes `toy.json`, and a figure for each target."""
    if odd := [model for model in models if model.count(":") != 1]:
        raise OODError(f"Name each model as architecture:variant, such as realnvp:crsb_ib, not {listing(odd)}.")
    fits = {
        model: {
            name: [fit_toy(target, model, seed, settings) for seed in range(seeds)] for name, target in TARGETS.items()
        }
        for model in models
    }
    for name in TARGETS:
        PICTURE.write(out / f"toy_{name}.png", _figure(name, {model: runs[name][0] for model, runs in fits.items()}))
    figures = {
        model: {
            name: [dict(zip(ToyFit._fields[1:], fit[1:], strict=True)) for fit in runs]
            for name, runs in by_target.items()
        }
        for model, by_target in fits.items()
    }
    TOY_FIGURES.write(out / "toy.json", msgspec.json.format(msgspec.json.encode(figures)))

    def cells(model: str, figure: str, scale: float, style: str) -> list[str]:
        values = [[scale * run[figure] for run in runs] for runs in figures[model].values()]
        return [f"{mean(each):{style}}" + (f" ±{stdev(each):{style}}" if seeds > 1 else "") for each in values]

    likelihoods = [["floor H(u|y)", *(f"{target.floor:.3f}" for target in TARGETS.values()), "", ""]]
    for model in (model for model in models if "_" in model):
        published = " / ".join(f"{value:.3f}" for value in PUBLISHED.get((*model.split(":"),), ()))
        seconds = mean(run["seconds"] for runs in figures[model].values() for run in runs)
        likelihoods.append([model, *cells(model, "nll", 1, ".3f"), published or "-", f"{seconds:.0f}"])
    truth = ["the target itself", *(f"{100 * target.mass[target.bridges].sum():.2f}" for target in TARGETS.values())]
    bridges = [truth, *([model, *cells(model, "bridge_mass", 100, ".2f")] for model in models)]
    return [
        Table(
            "Conditional negative log-likelihood (Table 1)", ["Model", *TARGETS, "Published", "Seconds"], likelihoods
        ),
        Table("Mass between the modes, %", ["Model", *TARGETS], bridges),
    ]


def _figure(name: str, fits: dict[str, ToyFit]) -> bytes:
    titles = ["p(u)", "p(u | y = 0)", "base p(z)", "acceptance a(z)[0]", "p(y = 1 | u)"]
    figure, axes = panels(1 + len(fits), len(titles), 2.1, 2.1)
    target, points = TARGETS[name], grid()
    labels = target.label(points)
    rows = {"target": [target.mass, target.mass * ~labels, None, None, labels.float()]}
    for model, (flow, *_) in fits.items():
        density, conditional = flow.log_prob(points).exp(), "_" in model
        acceptance = flow.base.acceptance(points).sigmoid()[:, 0] if isinstance(flow.base, Resampled) else None
        by_class = [density[:, 0], flow.classify(points)[:, 1]] if conditional else [None, None]
        rows[model] = [density.mean(1), by_class[0], flow.base(points).exp().mean(1), acceptance, by_class[1]]
    for row, (model, images) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(model)
        for column, (panel, values) in enumerate(zip(row, images, strict=True)):
            panel.set(xticks=[], yticks=[], frame_on=False, title=titles[column] if model == "target" else "")
            if values is not None:  # a square root brings out thin bridges
                shown = torch.as_tensor(values).pow(0.5 if column < 3 else 1).view(CELLS, CELLS).T
                colours = "coolwarm" if column == 4 else "magma"
                panel.imshow(shown, colours, origin="lower", extent=(-EXTENT, EXTENT) * 2, vmin=0)
    return as_png(figure)
