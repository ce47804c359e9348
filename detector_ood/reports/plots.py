"""Plots of an evaluation."""

import io
from typing import Any

import numpy as np

from detector_ood.core.errors import require
from detector_ood.core.outputs import PICTURE
from detector_ood.evaluation.metrics import Ranking
from detector_ood.evaluation.results import Results
from detector_ood.records.matching import Outcome
from detector_ood.reports.pictures import FAMILIAR, UNKNOWN


def panels(rows: int, columns: int, width: float = 3.2, height: float = 3) -> tuple[Any, Any]:
    """A figure and its (rows, columns) axes, apart from pyplot's global state."""
    figure = require("matplotlib.figure").Figure((columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain(text: str) -> str:
    """Text that matplotlib will not read as mathematics, or hide from a legend."""
    return text.replace("$", r"\$").lstrip("_")


def as_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Comment": PICTURE.marks[0].decode()})
    return buffer.getvalue()


def roc_curves(evaluation: Results) -> bytes:
    figure, [[axes]] = panels(1, 1, 8, 4.8)
    familiar = evaluation.test.outcome == Outcome.CORRECT
    for index, (name, run) in enumerate(evaluation.runs.items()):
        label = f"{plain(name)} ({evaluation[name]['auroc']:.3f})"
        axes.plot(*Ranking(run.scores, familiar).roc(), "-" if index < 10 else "--", label=label, linewidth=1.4)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(
        xlabel="Unknown boxes accepted (FPR)", ylabel="Correct boxes accepted (TPR)", aspect=1, xlim=(0, 1), ylim=(0, 1)
    )
    axes.legend(title="Method (AUROC)", loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=9)
    return as_png(figure)


def histograms(evaluation: Results) -> bytes:
    columns = min(len(evaluation.runs), 4)
    figure, grid = panels(-(-len(evaluation.runs) // columns), columns, 2.8, 2.1)
    familiar = evaluation.test.outcome == Outcome.CORRECT
    for axes, (name, run) in zip(grid.flat, evaluation.runs.items(), strict=False):
        low, high = np.quantile(run.scores[run.scores > -1e20], [0.01, 1])  # the outer bin takes the far tail
        for rows, colour, label in ((familiar, FAMILIAR, "correct"), (~familiar, UNKNOWN, "unknown")):
            axes.hist(
                run.scores[rows].clip(low, high),
                40,
                range=(low, high),
                density=True,
                color=colour,
                alpha=0.55,
                label=label,
            )
        axes.set(title=plain(name), yticks=[])
    for axes in grid.flat[len(evaluation.runs) :]:
        axes.set_axis_off()
    grid[0, 0].legend(frameon=False)
    return as_png(figure)
