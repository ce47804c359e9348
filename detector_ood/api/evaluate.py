"""A table of methods on one set of test records."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from detector_ood.api.fit import fit_ood
from detector_ood.api.head import OODHead
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.recipe import VARIANTS, EncoderSpec, Recipe, load_recipe, named_recipes
from detector_ood.core.scores import Scores
from detector_ood.core.views import LOGITS, Source, from_source, needs_encoder
from detector_ood.evaluation.baselines import TRAINED, UNTRAINED
from detector_ood.evaluation.ensemble import ENSEMBLES
from detector_ood.evaluation.metrics import check_both_kinds
from detector_ood.evaluation.open_set import Outcomes
from detector_ood.evaluation.results import Results
from detector_ood.evaluation.summary import Run, counted_rows, summarise
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records
from detector_ood.records.selection import familiar_rows
from detector_ood.reports.html import html_report
from detector_ood.reports.tables import evaluation_tables
from detector_ood.reports.terminal import as_text

FLOW = "flow"  # the row of the head that was given
USUAL_METHODS = ("softmax", "class_softmax", "scene")
_BUILT_IN = ["all", *UNTRAINED, *TRAINED, *ENSEMBLES, *VARIANTS]
RecordsOrPath = Records | StrPath


class Evaluation(Results):
    """`evaluation["flow"]["auroc"]` is a figure, and `print(evaluation)` the table."""

    def __repr__(self) -> str:
        return as_text(evaluation_tables(self))

    def to_html(self) -> str:
        """A self-contained report, with ROC curves, histograms and crops of the worst mistakes."""
        return html_report(self)


def evaluate(
    test: RecordsOrPath,
    flow: OODHead | StrPath | None = None,
    *,
    train: RecordsOrPath | None = None,
    methods: Sequence[str] | None = None,
    unfamiliar: RecordsOrPath | None = None,
    ensemble: Sequence[RecordsOrPath] = (),
    seeds: int = 1,
    variant_recipe: StrPath | Recipe = "paper",
    false_alarm_rate: float = DEFAULT_RATE,
    resamples: int = 200,
) -> Evaluation:
    """How well a fitted head (`flow`) and other `methods` tell correct detections from unknown ones.

    Args:
        test: Records, or the folder that holds them. So are `train`, `unfamiliar` and each of `ensemble`.
        train: What the methods that need fitting are fitted on, once for each of `seeds`.
        methods: Baselines, flow variants (built on `variant_recipe`), recipes, or "all". Defaults to the three that
            a head has to beat: the confidence, the class-only softmax, and the scene without the box.
        unfamiliar: A second data set, all of whose detections count as the unknown ones.
        ensemble: Other detectors' records of the test images.
    """
    if seeds < 1:
        raise OODError(f"The number of seeds must be at least 1, not {seeds}.")
    head = flow if flow is None or isinstance(flow, OODHead) else OODHead.load(flow)
    views = views_needed(head, methods or (), load_recipe(variant_recipe), fitted=train is not None)
    if "all" in (methods or ()):
        views.update(from_source(Source.PICTURE))
    fitting = None if train is None else _loaded(train, views)
    members = [_loaded(member, ()) for member in ensemble]
    records = _test_set(_loaded(test, views), None if unfamiliar is None else _loaded(unfamiliar, views))
    records = records[records.scores >= head.info.min_confidence] if head else records
    names = _expanded(methods, records, fitting, members)
    if not (names or head):
        raise OODError("There is nothing to evaluate. Give a head (--flow), or name a method.")
    counts, counted = records.counts(), counted_rows(records.outcome)
    check_both_kinds(records.outcome[counted] == Outcome.CORRECT)
    tested = records.provenance("the test records")
    if fitting:
        trained = fitting.provenance("the training records")
        trained.check_alike(tested)
        trained.check_apart(tested)
    familiar = fitting[familiar_rows(fitting.outcome, fitting.scores) & fitting.finite()] if fitting else records

    head_scores: list[Scores] = []

    def scored(fitted: OODHead) -> Run:
        fitted.provenance.check_alike(tested, any_preparation=True)
        fitted.provenance.note_preparation(records.detector.preparation, tested.subject)
        fitted.provenance.check_apart(tested)
        scores = fitted(records.views, records.labels, false_alarm_rate)
        head_scores.append(scores[counted])
        return Run(scores.log_likelihood.numpy(), scores.is_ood.numpy())

    runs = {FLOW: [scored(head)]} if head else {}
    for name in names:
        if name in ENSEMBLES:
            runs[name] = [Run(_lowest_where_broken(ENSEMBLES[name](records, members), records))]
        elif baseline := (UNTRAINED | TRAINED).get(name):
            readable = replace(records, views={key: view.nan_to_num(0, 0, 0) for key, view in records.views.items()})
            scores = [baseline(familiar, readable, seed) for seed in range(seeds if name == "gmmdet" else 1)]
            runs[name] = [Run(_lowest_where_broken(each, records)) for each in scores]
        else:
            recipe = load_recipe(variant_recipe).variant(name) if name in VARIANTS else load_recipe(name)
            runs[name] = [scored(fit_ood(fitting, recipe=recipe, seed=seed)) for seed in range(seeds)]
    outcomes, class_names = Outcomes.of(records), records.detector.class_names
    figures = {name: summarise(each, outcomes, class_names, resamples) for name, each in runs.items()}
    counts["non_finite"] = int((~records.finite() & counted).sum())
    first_runs = {name: each[0].of(counted) for name, each in runs.items()}
    return Evaluation(figures, counts, false_alarm_rate, records[counted], first_runs, next(iter(head_scores), None))


def views_needed(head: OODHead | None, methods: Sequence[str], variant_recipe: Recipe, fitted: bool) -> set[str]:
    """The views that an evaluation reads. Raises for a method that does not exist."""
    views = {LOGITS, *(head.info.view_sizes if head else ())}
    for name in methods:
        if name not in _BUILT_IN:
            if name not in named_recipes() and not name.endswith((".yaml", ".yml")):
                choices = listing([*_BUILT_IN, *named_recipes()], 50)
                raise OODError(f"There is no method {name!r}. Choose from {choices}, or give a recipe file.")
            views.update(load_recipe(name).views)
        if not fitted and name not in ("all", *UNTRAINED, *ENSEMBLES):
            raise OODError(f"The method {name!r} has to be fitted. Give training records (--train).")
    return views | {*variant_recipe.views, *load_recipe("default").views} if fitted else views


def encoder_needed(methods: Sequence[str]) -> EncoderSpec | None:
    """That of the first method which is a recipe with a second network."""
    recipes = (load_recipe(name) for name in methods if name not in _BUILT_IN)
    return next((recipe.encoder for recipe in recipes if needs_encoder(recipe.views)), None)


def _loaded(source: RecordsOrPath, views: Collection[str]) -> Records:
    return source.only(views) if isinstance(source, Records) else Records.load(source, views)


def _lowest_where_broken(scores: np.ndarray, records: Records) -> np.ndarray:
    """As a head does, rank a box with non-finite views last. The table says how many there are."""
    return np.where(records.finite(), scores, -np.inf)


def _expanded(
    methods: Sequence[str] | None, test: Records, train: Records | None, members: Sequence[Records]
) -> list[str]:
    has_scenes = all(each.scenes is not None for each in (test, train or test))
    untrained = [name for name in UNTRAINED if name != "scene" or has_scenes]
    names = [name for name in USUAL_METHODS if name in untrained] if methods is None else []
    for name in methods or ():
        if name == "all":
            names += [*untrained, *(ENSEMBLES if members else ())]
            names += [*TRAINED, *VARIANTS, "default"] if train else []
            if train and train.encoder and needs_encoder(train.views):
                names.append("words" if train.encoder.reads_text else "encoder")
        else:
            names.append(name)
    if not members and ENSEMBLES.keys() & names:
        raise OODError("An ensemble needs other detectors' records of the test images (--ensemble).")
    return list(dict.fromkeys(names))


def _test_set(test: Records, unfamiliar: Records | None) -> Records:
    if unfamiliar is None:
        return test
    test.provenance("the familiar set").check_apart(unfamiliar.provenance("the unfamiliar set"), "cannot be right")
    known = np.where(test.outcome == Outcome.UNKNOWN, Outcome.IGNORED, test.outcome)
    known[familiar_rows(test.outcome, test.scores)] = Outcome.CORRECT
    unknown = np.full_like(unfamiliar.outcome, Outcome.UNKNOWN)
    # What was labelled unknown no longer counts, and a whole photo of the second set does.
    test = replace(test, outcome=known, object=None, unknown_objects=np.zeros(len(test.image_ids), int))
    return test.join(replace(unfamiliar, outcome=unknown, unknown_objects=np.ones(len(unfamiliar.image_ids), int)))
