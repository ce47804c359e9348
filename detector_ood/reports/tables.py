"""Results as rows of text, for the terminal and the HTML report alike."""

from collections import Counter
from typing import NamedTuple

from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.views import needs_encoder
from detector_ood.evaluation.results import Results
from detector_ood.evaluation.summary import Figure
from detector_ood.records.matching import Outcome
from detector_ood.score.info import HeadInfo
from detector_ood.score.score import Score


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


def _interval(figure: Figure, style: str) -> str:
    return "-".join(_number(end, style) for end in figure.interval or ()) or "-"


def evaluation_tables(evaluation: Results) -> list[Table]:
    counts, ranking, further = evaluation.counts, [], []
    for name, method in evaluation.methods.items():
        get, seeds = method.figures.get, method.seeds
        auroc, strictest = method.figures["auroc"], method.figures["tpr_at_5_fpr"]
        tprs = [_cell(get(f"tpr_at_{percent}_fpr"), "%", seeds) for percent in (5, 10, 20)]
        ranking.append(
            [name, _cell(auroc, ".3f", seeds), _interval(auroc, ".3f"), tprs[0], _interval(strictest, "%"), *tprs[1:]]
        )
        styles = {
            "same_class_auroc": ".3f",
            "aupr": ".3f",
            "fpr_at_95_tpr": "%",
            "correct_flagged": "%",
            "unknown_passed": ".0f",
        }
        further.append([name, *(_cell(get(key), style) for key, style in styles.items())])
    others = ", ".join(
        f"{counts[kind]:,} {kind}" for kind in ("misclassified", "background", "ignored", "unlabelled") if counts[kind]
    )
    note = "Correct boxes are the positives. Intervals (95 %) come from resampling images; ± is the spread over seeds."
    test = evaluation.test
    strangers = Counter(test.truth[(test.outcome == Outcome.UNKNOWN) & (test.truth >= 0)].tolist()).most_common(12)
    if strangers:  # a misspelt class shows up here
        note += f" Unknown: {', '.join(f'{test.truth_names[index]} ({count:,})' for index, count in strangers)}."
    note += f" Not counted: {others}." if others else ""
    note += f" {counts['non_finite']:,} boxes have non-finite views and rank last." if counts["non_finite"] else ""
    images = len(evaluation.test.image_ids)
    name, first = next(iter(evaluation.methods.items()))
    classes = [
        [
            each.name,
            f"{each.correct:,}",
            f"{each.unknown:,}",
            _number(each.auroc, ".3f"),
            _number(each.correct_flagged, "%"),
            _number(each.unknown_flagged, "%"),
        ]
        for each in first.classes
    ]
    return [
        Table(
            f"{counts['correct']:,} correct and {counts['unknown']:,} unknown boxes in {images:,} images",
            ["Method", "AUROC", "Interval", "TPR at 5% FPR", "Interval", "at 10%", "at 20%"],
            ranking,
            note,
        ),
        Table(
            "Further figures",
            ["Method", "Same-class AUROC", "AUPR", "FPR at 95% TPR", "Correct flagged %", "Unknown passed"],
            further,
            f"Before flagging, all {counts['unknown']:,} unknown boxes pass for known objects; the last column is how "
            f"many still do at a false-alarm rate of {evaluation.false_alarm_rate:g}.",
        ),
        Table(
            f"By predicted class: {name}",
            ["Class", "Correct", "Unknown", "AUROC", "Correct flagged %", "Unknown flagged %"],
            classes,
        ),
    ]


def head_tables(info: HeadInfo, score: Score) -> list[Table]:
    calibration = score.calibration
    facts = {
        "Format version": info.format_version,
        "Recipe": info.recipe.name,
        "Detector": info.detector.name if info.detector else "any whose views have these sizes",
        "Views": ", ".join(f"{name} ({size})" for name, size in info.view_sizes.items()),
        "Weights": ", ".join(f"{name} {weight:.2f}" for name, weight in score.sum.view_weights.items()),
        "Fitted on": f"{sum(info.boxes_per_class):,} boxes in {info.image_count:,} images",
        "Calibrated on": f"{int(calibration.boxes.sum()):,} held-out boxes",
        "Lowest false-alarm rate": f"{calibration.lowest_rate:.2g}",
    }
    if needs_encoder(info.view_sizes):
        facts["Encoder"] = f"{info.recipe.encoder.name} at {info.recipe.encoder.revision or 'a local folder'}"
    groups = calibration.groups.tolist()
    classes = [
        [
            name,
            f"{info.boxes_per_class[label]:,}",
            f"{int(calibration.boxes[label]):,}",
            "own" if groups[label] not in (0, groups[-1]) else "pooled",
            _number(calibration.rates[label].item() if calibration.boxes[label] else None, "%"),
        ]
        for label, name in enumerate(info.class_names)
        if info.boxes_per_class[label]
    ]
    uncovered = ", ".join(dict.fromkeys(info.uncovered_classes))
    note = f"Not covered by the fit, so compared with familiar boxes of any class: {uncovered}."
    return [
        Table("Head", [], [[key, str(value)] for key, value in facts.items()]),
        Table(
            "Classes",
            ["Class", "Boxes", "Held out", "Calibration", f"Flagged % at {DEFAULT_RATE:g}"],
            classes,
            note if uncovered else "",
        ),
    ]
