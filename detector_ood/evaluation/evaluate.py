"""A table of methods on one set of test records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from detector_ood.errors import OODError, listing
from detector_ood.evaluation.baselines import TRAINED, UNTRAINED
from detector_ood.evaluation.ensemble import ENSEMBLES
from detector_ood.evaluation.metrics import check_both_kinds
from detector_ood.evaluation.summary import MethodFigures, Run, summarise
from detector_ood.files import StrPath
from detector_ood.fitting.detector import familiar_rows, fit_ood, records_for
from detector_ood.head.head import DEFAULT_RATE, OODHead
from detector_ood.head.scores import Scores
from detector_ood.recipe import VARIANTS, Recipe, load_recipe, named_recipes
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records

FLOW = "flow"  # the row of the head that was given
Source = Records | StrPath


@dataclass(frozen=True, repr=False)
class Evaluation:
    """`evaluation["flow"]["auroc"]` is a figure, and `print(evaluation)` the table."""

    methods: dict[str, MethodFigures]
    counts: dict[str, int]  # of all detections, by outcome
    false_alarm_rate: float
    test: Records  # the correct and the unknown boxes
    runs: dict[str, Run]  # each method's first seed
    scores: Scores | None  # of the first method that is a flow

    def __getitem__(self, method: str) -> MethodFigures:
        return self.methods[method]

    def __repr__(self) -> str:
        from detector_ood.reports.tables import evaluation_tables
        from detector_ood.reports.terminal import as_text

        return as_text(evaluation_tables(self))

    def to_json(self) -> bytes:
        content = {"images": len(self.test.image_ids), "boxes": self.counts, "false_alarm_rate": self.false_alarm_rate}
        return msgspec.json.format(msgspec.json.encode(content | {"methods": self.methods}))


def evaluate(
    test: Source,
    flow: OODHead | StrPath | None = None,
    *,
    train: Source | None = None,
    methods: Sequence[str] = ("softmax",),
    unfamiliar: Source | None = None,
    ensemble: Sequence[Source] = (),
    seeds: int = 1,
    variant_recipe: StrPath | Recipe = "paper",
    false_alarm_rate: float = DEFAULT_RATE,
    resamples: int = 200,
) -> Evaluation:
    """How well a fitted `flow` and other `methods` tell correct detections from unknown ones.

    Args:
        test: Records, or the folder that holds them. So are `train`, `unfamiliar` and each of `ensemble`.
        train: What the methods that need fitting are fitted on, once for each of `seeds`.
        methods: Baselines, flow variants (built on `variant_recipe`), recipes, or "all".
        unfamiliar: A second data set, all of whose detections count as the unknown ones.
        ensemble: Other detectors' records of the test images.
    """
    if seeds < 1:
        raise OODError(f"The number of seeds must be at least 1, not {seeds}.")
    head = flow if flow is None or isinstance(flow, OODHead) else OODHead.load(flow)
    fitting = None if train is None else _loaded(train)
    members = list(map(_loaded, ensemble))
    names = _expanded(methods, fitting, members)
    views = None if fitting else ["logits", *(head.info.view_sizes if head else ())]
    records = _test_set(_loaded(test, views), None if unfamiliar is None else _loaded(unfamiliar, views))
    counts = records.counts()
    records = records[np.isin(records.outcome, (Outcome.CORRECT, Outcome.UNKNOWN))]
    check_both_kinds(records.outcome == Outcome.CORRECT)
    if fitting:
        _check_apart(fitting, records)
    familiar = fitting[familiar_rows(fitting.outcome, fitting.scores) & fitting.finite()] if fitting else records

    flow_scores: list[Scores] = []

    def scored(fitted: OODHead) -> Run:
        fitted.check_unseen(records.image_ids)
        views = records_for(fitted, records).views
        flow_scores.append(scores := fitted(views, torch.from_numpy(records.labels), false_alarm_rate))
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
    figures = {name: summarise(each, records, resamples) for name, each in runs.items()}
    counts["non_finite"] = int((~records.finite()).sum())
    first_runs = {name: each[0] for name, each in runs.items()}
    return Evaluation(figures, counts, false_alarm_rate, records, first_runs, next(iter(flow_scores), None))


def _loaded(source: Source, views: Sequence[str] | None = None) -> Records:
    return source if isinstance(source, Records) else Records.load(source, views)


def _lowest_where_broken(scores: np.ndarray, records: Records) -> np.ndarray:
    """As a head does, rank a box with non-finite views last. The table says how many there are."""
    return np.where(records.finite(), scores, -np.inf)


def _expanded(methods: Sequence[str], train: Records | None, members: Sequence[Records]) -> list[str]:
    names: list[str] = []
    for name in methods:
        if name == "all":
            names += [*UNTRAINED, *(ENSEMBLES if members else ())]
            names += [*TRAINED, *VARIANTS, "default", *["encoder"] * ("encoder" in train.views)] if train else []
        else:
            names.append(name)
    known = [*UNTRAINED, *TRAINED, *ENSEMBLES, *VARIANTS, *named_recipes()]
    for name in names:
        if name not in known and not name.endswith((".yaml", ".yml")):
            raise OODError(f"There is no method {name!r}. Choose from {listing(['all', *known], 50)}, or a recipe file.")
        if name in ENSEMBLES and not members:
            raise OODError(f"The method {name!r} needs other detectors' records of the test images (--ensemble).")
        if name not in (*UNTRAINED, *ENSEMBLES) and train is None:
            raise OODError(f"The method {name!r} has to be fitted. Give training records (--train).")
    return list(dict.fromkeys(names))


def _test_set(test: Records, unfamiliar: Records | None) -> Records:
    if unfamiliar is None:
        return test
    if shared := int(np.isin(unfamiliar.image_ids, test.image_ids).sum()):
        raise OODError(f"{shared:,} images are in both the familiar and the unfamiliar set. Keep the two apart.")
    known = np.where(test.outcome == Outcome.UNKNOWN, Outcome.IGNORED, test.outcome)
    known[familiar_rows(test.outcome, test.scores)] = Outcome.CORRECT
    unknown = np.full_like(unfamiliar.outcome, Outcome.UNKNOWN)
    return replace(test, outcome=known).join(replace(unfamiliar, outcome=unknown))


def _check_apart(train: Records, test: Records) -> None:
    if reason := train.detector.difference(test.detector.fingerprint):
        raise OODError(f"The test records come from another detector than the training records: {reason}.")
    if shared := int(np.isin(test.image_ids, train.image_ids).sum()):
        raise OODError(f"{shared:,} test images are also training images, which would flatter the figures. Use another split.")
