"""The tables of docs/accuracy.md, from stored records: `python -m benchmarks.accuracy [TABLE ...]`.

Test images are halved by their hash. Designs were chosen on the even half; this reports the odd half.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from msgspec import structs
from pytorch_ood import detector as pytorch_ood

from benchmarks.extract_records import HARMS
from benchmarks.places import RUNS
from benchmarks.suite import BENCHMARKS, PAIRS
from detector_ood import OODError, OODHead, Records, fit_ood
from detector_ood.core.recipe import load_recipe
from detector_ood.evaluation import baselines
from detector_ood.evaluation.open_set import Outcomes
from detector_ood.evaluation.summary import MethodFigures, Run, summarise
from detector_ood.records.matching import Outcome

VIEWS = load_recipe("words").views
Rows = Iterator[tuple[str, Callable[[str], str]]]  # a title, and each benchmark's cell


@cache
def records(name: str, part: str) -> Records:
    return Records.load(RUNS / name / part, VIEWS)


def half(test: Records, parity: int = 1) -> Records:
    chosen = test.image_ids % 2 == parity
    return replace(test, unknown_objects=test.unknown_objects * chosen)[chosen[test.image]]


def reported(name: str, recipe: str = "default") -> Records:
    return half(records(name, "encoder-test" if recipe == "encoder" else "test"))


def correct(boxes: Records) -> Records:
    return boxes[boxes.outcome == Outcome.CORRECT]


def unlabelled(boxes: Records) -> Records:
    return replace(boxes, outcome=np.full_like(boxes.outcome, Outcome.UNLABELLED))


@cache
def head(name: str, recipe: str = "default", *settings: str) -> OODHead:
    train = records(name, "encoder-train" if recipe == "encoder" else "train")
    return fit_ood(train, recipe=load_recipe(recipe, settings))


def figures(run: Run, test: Records, resamples: int = 0) -> MethodFigures:
    return summarise([run], Outcomes.of(test), test.detector.class_names, resamples)


def judged(fitted: OODHead, test: Records, resamples: int = 0) -> MethodFigures:
    scores = fitted(test.views, test.labels)
    return figures(Run(scores.log_likelihood.numpy(), scores.is_ood.numpy()), test, resamples)


def alarms(fitted: OODHead, boxes: Records) -> str:
    return percent(fitted(correct(boxes).views, correct(boxes).labels).is_ood.float().mean().item(), 1)


def percent(share: float, digits: int = 0) -> str:
    return f"{100 * share:.{digits}f}"


def from_pytorch_ood(kind: str, train: Records, test: Records) -> np.ndarray:
    """On the logits, which is what it is given by a detector."""
    scorer, labels = getattr(pytorch_ood, kind)(None), torch.from_numpy(np.unique(train.labels, return_inverse=True)[1])
    if hasattr(scorer, "fit_features"):
        return -scorer.fit_features(train.views["logits"], labels).predict_features(test.views["logits"]).numpy()
    return -scorer.predict_logits(baselines.class_logits(test)).numpy()


OTHERS: dict[str, Callable[[Records, Records], np.ndarray]] = {
    "The scene alone": lambda train, test: baselines.scene(train, test, 0),
    "The size alone": lambda train, test: test.views["size"][:, 0].numpy(),
    "The detector's confidence": lambda train, test: test.scores,
    **{
        f"pytorch-ood: {kind}": lambda train, test, kind=kind: from_pytorch_ood(kind, train, test)
        for kind in ("MaxSoftmax", "EnergyBased", "Mahalanobis", "KNN")
    },
}
RECIPES = ("paper", "default", "encoder", "words")


@cache
def method(name: str, title: str) -> MethodFigures:
    if title in RECIPES:
        return judged(head(name, title), reported(name, title), resamples=300)
    return figures(Run(OTHERS[title](correct(records(name, "train")), reported(name))), reported(name))


def caught() -> Rows:
    """Caught, %"""

    def cell(name: str, title: str) -> str:
        figure = method(name, title).figures["caught"]
        interval = f" ({'-'.join(map(percent, figure.interval))})" if title in ("default", "words") else ""
        return percent(figure.mean) + interval

    def counted(name: str) -> str:
        return str(sum(each.unknown for each in method(name, "default").classes if each.caught is not None))

    yield "Unknown boxes that count", counted
    for title in (*OTHERS, *RECIPES):
        yield title, lambda name, title=title: cell(name, title)


def aurocs() -> Rows:
    """AUROC within a class / within a photo"""

    def cell(name: str, title: str) -> str:
        found = method(name, title).figures
        return " / ".join(
            f"{found[key].mean:.2f}" if key in found else "-" for key in ("same_class_auroc", "within_photo_auroc")
        )

    for title in ("The scene alone", "The detector's confidence", "pytorch-ood: MaxSoftmax", *RECIPES):
        yield title, lambda name, title=title: cell(name, title)


def flags() -> Rows:
    """Flagged at 0.05, %"""

    def by_class(name: str, recipe: str) -> str:
        rates = [each.correct_flagged for each in method(name, recipe).classes if each.correct >= 100]
        return "-".join(dict.fromkeys(percent(each, 1) for each in (min(rates), max(rates)))) if rates else "-"

    yield "Unknown objects that were boxed at all", lambda name: percent(method(name, "default")["objects_boxed"])
    for recipe in RECIPES:
        for title, key, digits in (("unknown boxes", "unknown_flagged", 0), ("familiar boxes", "correct_flagged", 1)):
            yield f"`{recipe}`: {title}", lambda name, r=recipe, k=key, d=digits: percent(method(name, r)[k], d)
        if recipe in ("default", "words"):
            yield f"`{recipe}`: familiar, in each class with 100 boxes", lambda name, r=recipe: by_class(name, r)


def rates() -> Rows:
    """Familiar boxes flagged at 0.05, %"""

    def outside(name: str, recipe: str) -> str:
        boxes = half(records(name, "coco"))
        return alarms(head(name, recipe), boxes[~head(name, recipe).score.is_covered.numpy()[boxes.labels]])

    def with_two_boxes(name: str) -> str:
        """Each common class in turn has two boxes in the fit."""
        train, test, flagged = records(name, "train"), correct(reported(name)), []
        for label in np.argsort(-np.bincount(correct(train).labels))[:2]:
            own = (train.labels == label) & (train.outcome == Outcome.CORRECT)
            boxes = test[test.labels == label]
            flagged.append(fit_ood(train[~own | (own.cumsum() <= 2)])(boxes.views, boxes.labels).is_ood)
        return percent(torch.cat(flagged).float().mean().item(), 1)

    for harm in HARMS:
        yield f"`default` after {harm}", lambda name, harm=harm: alarms(head(name), records(name, harm))
    yield "`default`, fitted on video frames", lambda name: alarms(fit_ood(records(name, "video")), reported(name))
    yield "`default`, classes with two boxes in the fit", with_two_boxes
    for recipe in ("default", "words"):
        yield f"`{recipe}`, classes outside the fit", lambda name, recipe=recipe: outside(name, recipe)
    for recipe in ("paper", "default"):
        yield f"`{recipe}`, validation photos", lambda name, r=recipe: alarms(head(name, r), records(name, "val"))


def field(name: str, share: float) -> Records:
    """The design half without labels, with that share of boxes on unknown objects, as far as it has so many."""
    boxes, random = half(records(name, "test"), parity=0), np.random.default_rng(0)
    strange = np.unique(boxes.image[boxes.outcome == Outcome.UNKNOWN])
    counts, plain = (
        np.bincount(boxes.image[boxes.outcome == Outcome.UNKNOWN], minlength=len(boxes.image_ids)),
        ~np.isin(boxes.image, strange),
    )
    strange = random.permutation(strange)
    wanted = share / (1 - share) * (plain & (boxes.outcome == Outcome.CORRECT)).sum()
    return unlabelled(boxes[plain | np.isin(boxes.image, strange[counts[strange].cumsum() <= wanted])])


def little_data() -> Rows:
    """`default`: unknown / familiar boxes flagged at 0.05, in the classes that the full fit covers, %"""

    def cell(name: str, fitted: OODHead) -> str:
        test = reported(name)
        found = judged(fitted, test[head(name).score.is_covered.numpy()[test.labels]])
        return f"{percent(found['unknown_flagged'])} / {percent(found['correct_flagged'], 1)}"

    def few(name: str, count: int) -> OODHead:
        train = records(name, "train")
        images = np.random.default_rng(0).permutation(len(train.image_ids))[:count]
        return fit_ood(train[np.isin(train.image, images)])

    def calibrated(name: str, share: float) -> OODHead:
        return fit_ood(records(name, "train")).calibrate(field(name, share))

    yield "As fitted", lambda name: cell(name, head(name))
    yield "Fitted on 50 photos", lambda name: cell(name, few(name, 50))
    yield "Fitted without labels", lambda name: cell(name, fit_ood(unlabelled(records(name, "train"))))
    for share, words in ((0, "no unknowns"), (0.1, "a tenth of unknowns")):
        yield f"Fitted on field photos with {words}", lambda name, s=share: cell(name, fit_ood(field(name, s)))
        yield f"Calibrated on field photos with {words}", lambda name, s=share: cell(name, calibrated(name, s))


def ablation() -> Rows:
    """Caught by `default` without each part, %"""

    def cell(name: str, fitted: OODHead) -> str:
        return percent(judged(fitted, reported(name))["caught"])

    yield "`default`", lambda name: cell(name, head(name))
    for view, terms in load_recipe("default").terms.items():
        for group in [[term] for term in terms] if view == "logits" else [list(terms)]:
            settings = [f"terms.{view}.{term}=0" for term in group]
            title = f"Without `{group[0] if view in ('logits', 'joint') else view}`"
            yield title, lambda name, s=settings: cell(name, head(name, "default", *s))
    yield "Without the relief", lambda name: cell(name, head(name, "default", "relief=0"))
    yield "Without altered copies", lambda name: cell(name, fit_ood(replace(records(name, "train"), twin=None)))


def words() -> Rows:
    """`words`"""

    def asked(name: str) -> str:
        boxes = correct(reported(name))
        return percent(head(name, "words").in_doubt(boxes.views, torch.from_numpy(boxes.labels)).float().mean().item())

    def renamed(name: str) -> str:
        train = records(name, "train")
        names = [f"defect_{label}" for label in range(len(train.detector.class_names))]
        detector = structs.replace(train.detector, class_names=names)
        return percent(judged(fit_ood(replace(train, detector=detector), recipe="words"), reported(name))["caught"])

    yield "Familiar boxes for which the model is asked, %", asked
    yield (
        "Caught if it is asked for every box, %",
        lambda name: percent(judged(head(name, "words", "doubt=1"), reported(name))["caught"]),
    )
    yield "Caught with the classes called `defect_0`, ..., %", renamed


TABLES: Mapping[str, Callable[[], Rows]] = {
    each.__name__: each for each in (caught, aurocs, flags, rates, little_data, ablation, words)
}


def _cell(make: Callable[[str], str], name: str) -> str:
    try:
        return make(name)
    except OODError as error:  # this benchmark has no such records
        print(f"{name}: {error}", file=sys.stderr)
        return "-"


def print_table(table: Callable[[], Rows], names: Sequence[str], averaged: Sequence[str]) -> None:
    header = [*averaged, *(["Mean"] if averaged else []), *(name for name in names if name not in averaged)]
    print(f"\n| {table.__doc__} | {' | '.join(header)} |\n|{' --- |' * (1 + len(header))}")
    for title, make in table():
        cells = {name: _cell(make, name) for name in names}
        values = [cells[name].split()[0] for name in averaged]
        has_mean = values and "-" not in values and not title.endswith("count")
        cells["Mean"] = f"{np.mean(list(map(float, values))):.{int('.' in values[0])}f}" if has_mean else ""
        print(f"| {title} | {' | '.join(map(cells.__getitem__, header))} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for each in map(TABLES.__getitem__, sys.argv[1:] or TABLES):
        print_table(each, list(BENCHMARKS), list(PAIRS) if each in (caught, ablation) else [])
