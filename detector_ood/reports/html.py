"""One self-contained HTML report of an evaluation."""

import base64
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detector_ood.core.errors import OODError, printable, require
from detector_ood.core.scores import Scores
from detector_ood.data.video import read_picture
from detector_ood.evaluation.results import Results
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records
from detector_ood.reports.pictures import as_jpeg
from detector_ood.reports.plots import histograms, roc_curves
from detector_ood.reports.tables import evaluation_tables

_CROPS = 24
_CROP_SIDE = 160


class Crop(NamedTuple):
    jpeg: bytes | None  # None where the image has moved since extraction
    file: str
    label: str
    truth: str
    confidence: float
    p_value: float
    shares: dict[str, float]
    looks_like: str


def _crop(test: Records, scores: Scores, row: int) -> Crop:
    path = Path(test.image_paths[test.image[row]])
    x0, y0, x1, y1 = test.boxes[row].round().astype(int).tolist()
    try:
        picture = read_picture(str(path)).crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)))
        scale = _CROP_SIDE / max(picture.size)
        jpeg = as_jpeg(picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))))
    except OODError:
        jpeg = None
    truth = test.truth_names[test.truth[row]] if test.truth[row] >= 0 else "unlabelled"
    shares = {name: share[row].item() for name, share in scores.shares().items()}
    label = test.detector.class_names[test.labels[row]]
    word, p_value = (
        "" if scores.looks_like is None else str(scores.looks_like[row]),
        min(scores.p_value[row].item(), 0.99),
    )  # 1 would say that it was not judged
    return Crop(jpeg, printable(path.name), label, truth, float(test.scores[row]), p_value, shares, word)


def _galleries(test: Records, scores: Scores) -> list[tuple[str, int, list[Crop]]]:
    familiar, flagged, p_values = test.outcome == Outcome.CORRECT, scores.is_ood.numpy(), scores.p_value.numpy()
    kinds = (("Missed unknowns", ~familiar & ~flagged, -p_values), ("False alarms", familiar & flagged, p_values))

    def worst(wrong: np.ndarray, order: np.ndarray) -> np.ndarray:
        """The classes take turns, or one of them would fill the gallery."""
        rows = np.flatnonzero(wrong)[order[wrong].argsort()]
        turn = np.zeros(len(rows))
        for label in np.unique(test.labels[rows]):
            own = test.labels[rows] == label
            turn[own] = np.arange(own.sum())
        return rows[turn.argsort(kind="stable")[:_CROPS]]

    return [
        (title, int(wrong.sum()), [_crop(test, scores, row) for row in worst(wrong, order)])
        for title, wrong, order in kinds
    ]


def html_report(evaluation: Results) -> str:
    environment = require("jinja2").Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        detector=evaluation.test.detector.name,
        tables=evaluation_tables(evaluation),
        plots={"ROC curves": roc_curves(evaluation), "Scores (higher is more familiar)": histograms(evaluation)},
        method=next((name for name, run in evaluation.runs.items() if run.flagged is not None), None),
        galleries=_galleries(evaluation.test, evaluation.scores) if evaluation.scores else [],
    )
