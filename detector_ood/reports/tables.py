"""Results as rows of text, for the terminal and the HTML report alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.views import needs_encoder
from detector_ood.evaluation.metrics import FPRS
from detector_ood.evaluation.results import Results
from detector_ood.evaluation.summary import Figure
from detector_ood.records.matching import Outcome
from detector_ood.score.info import HeadInfo
from detector_ood.score.score import Score

_INTERVAL = "Interval"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(100 * value, ".1f") if style == "%" else format(value, style)


def _cell(figure: Figure | None, style: str, seeds: int = 1) -> str:
    if figure is None:
        return "-"
    return _number(figure.mean, style) + (f" ±{_number(figure.spread, style)}" if seeds > 1 else "")


def _interval(figure: Figure | None, style: str) -> str:
    return "-".join(_number(end, style) for end in figure.interval) if figure and figure.interval else "-"


def _method_table(evaluation: Results, title: str, columns: Sequence[tuple[str, str, str]], note: str) -> Table:
    """Each column is a heading, a figure and its style. Methods that have none of them are left out."""
    rows = []
    for name, method in evaluation.methods.items():
        cells = [
            (_interval if heading == _INTERVAL else partial(_cell, seeds=method.seeds))(method.figures.get(key), style)
            for heading, key, style in columns
        ]
        if set(cells) != {"-"}:
            rows.append([name, *cells])
    return Table(title, ["Method", *(heading for heading, _, _ in columns)], rows, note)


def evaluation_tables(evaluation: Results) -> list[Table]:
    counts, images = evaluation.counts, len(evaluation.test.image_ids)
    judged = sum(each.unknown for each in next(iter(evaluation.methods.values())).classes if each.caught is not None)
    flags = _method_table(
        evaluation,
        f"What you get at a false-alarm rate of {evaluation.false_alarm_rate:g}",
        [
            ("Unknown flagged %", "unknown_flagged", "%"),
            (_INTERVAL, "unknown_flagged", "%"),
            ("Familiar flagged %", "correct_flagged", "%"),
            (_INTERVAL, "correct_flagged", "%"),
        ],
        "Intervals (95 %) come from resampling images; ± is the spread over seeds.",
    )
    fair = _method_table(
        evaluation,
        f"{counts['correct']:,} correct and {counts['unknown']:,} unknown boxes in {images:,} images",
        [
            ("Caught %", "caught", "%"),
            (_INTERVAL, "caught", "%"),
            ("AUROC within a photo", "within_photo_auroc", ".3f"),
            ("within a class", "same_class_auroc", ".3f"),
            ("of all boxes", "auroc", ".3f"),
            (_INTERVAL, "auroc", ".3f"),
        ],
        "Caught: unknown boxes below the 5 % point of the correct boxes of their own class. "
        f"{judged:,} are in classes with enough correct boxes for that."
        + (" `scene` never looks at the box: the photo gave those away." if "scene" in evaluation.methods else "")
        + _what_was_counted(evaluation),
    )
    objects = _method_table(
        evaluation,
        "Unknown objects",
        [
            ("Boxed at all %", "objects_boxed", "%"),
            ("Boxed and flagged %", "objects_flagged", "%"),
            ("A-OSE", "a_ose", ".0f"),
            ("Wilderness Impact", "wilderness_impact", ".4f"),
        ],
        f"A-OSE counts the unknown boxes that are not flagged. Without a head, it is {counts['unknown']:,}.",
    )
    rates = [(f"TPR at {percent}% FPR", f"tpr_at_{percent}_fpr", "%") for percent in FPRS]
    further = _method_table(
        evaluation,
        "Further figures",
        [
            rates[0],
            (_INTERVAL, *rates[0][1:]),
            *rates[1:],
            ("FPR at 95% TPR", "fpr_at_95_tpr", "%"),
            ("AUPR", "aupr", ".3f"),
        ],
        "Correct boxes are the positives.",
    )
    return [table for table in (flags, fair, objects, further, _class_table(evaluation)) if table.rows]


def _what_was_counted(evaluation: Results) -> str:
    counts, note = evaluation.counts, ""
    others = ", ".join(
        f"{counts[kind]:,} {kind}" for kind in ("misclassified", "background", "ignored", "unlabelled") if counts[kind]
    )
    test = evaluation.test
    strangers = Counter(test.truth[(test.outcome == Outcome.UNKNOWN) & (test.truth >= 0)].tolist()).most_common(12)
    if strangers:  # a misspelt class shows up here
        note += f" Unknown: {', '.join(f'{test.truth_names[index]} ({count:,})' for index, count in strangers)}."
    note += f" Not counted: {others}." if others else ""
    note += f" {counts['non_finite']:,} boxes have non-finite views and rank last." if counts["non_finite"] else ""
    return note


def _class_table(evaluation: Results) -> Table:
    name, first = next(iter(evaluation.methods.items()))
    classes = [
        [
            each.name,
            f"{each.correct:,}",
            f"{each.unknown:,}",
            _number(each.caught, "%"),
            _number(each.auroc, ".3f"),
            _number(each.correct_flagged, "%"),
            _number(each.unknown_flagged, "%"),
        ]
        for each in first.classes
    ]
    header = ["Class", "Correct", "Unknown", "Caught %", "AUROC", "Familiar flagged %", "Unknown flagged %"]
    return Table(f"By predicted class: {name}", header, classes)


def head_tables(info: HeadInfo, score: Score, taught: Mapping[str | None, int]) -> list[Table]:
    calibration = score.calibration
    facts = {
        "Format version": info.format_version,
        "Recipe": info.recipe.name,
        "Detector": info.detector.name if info.detector else "any whose views have these sizes",
        "Views": ", ".join(f"{name} ({size})" for name, size in info.view_sizes.items()),
        "Weights (`joint` is all views)": ", ".join(
            f"{name} {weight:.2f}" for name, weight in score.sum.view_weights.items()
        ),
        "Fitted on": f"{sum(info.boxes_per_class):,} boxes in {info.image_count:,} images",
        "Calibrated on": f"{int(calibration.boxes.sum()):,} held-out boxes, those of altered copies included",
        "Judges boxes from confidence": f"{info.min_confidence:g}",
        "Lowest false-alarm rate": f"{calibration.lowest_rate:.2g}",
    }
    if info.detector and info.detector.preparation:
        facts["Images prepared with"] = ", ".join(f"{key}={value}" for key, value in info.detector.preparation.items())
    if needs_encoder(info.view_sizes):
        facts["Encoder"] = f"{info.recipe.encoder.name} at {info.recipe.encoder.revision or 'a local folder'}"
    if taught:
        facts["Taught (boxes)"] = ", ".join(
            f"{'as fine' if name is None else repr(name)} ({count:,})" for name, count in taught.items()
        )
    groups, covered = calibration.groups.tolist(), score.is_covered.tolist()
    classes = [
        [
            name,
            f"{info.boxes_per_class[label]:,}",
            f"{int(calibration.boxes[label]):,}",
            "own" if groups.count(groups[label]) == 1 and groups[label] else "pooled",
            _number(calibration.rates[label].item() if calibration.boxes[label] else None, "%"),
        ]
        for label, name in enumerate(info.class_names)
        if covered[label]
    ]
    uncovered = ", ".join(dict.fromkeys(info.classes_outside(covered)))
    note = f"Too few boxes in the fit, so judged less sharply: {uncovered}."
    return [
        Table("Head", [], [[key, str(value)] for key, value in facts.items()]),
        Table(
            "Classes",
            ["Class", "Boxes", "Held out", "Calibration", f"Flagged % at {DEFAULT_RATE:g}"],
            classes,
            note if uncovered else "",
        ),
    ]
