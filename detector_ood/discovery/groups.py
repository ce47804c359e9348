"""The flagged boxes of some records, grouped by their looks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.core.views import LOGITS, Source, from_source
from detector_ood.discovery.grouping import MAX_LINKED, Projection, flagged_around, linked, nearest, repeats
from detector_ood.records.records import Records

_SAMPLE = 10_000
_MAX_CROPS = 1000
_SMALLEST, _MAX_GROUPS = 3, 60
_LIKENESS = {"detector": 0.35, "pictures": 0.3, "words": 0.8}


@dataclass(frozen=True, repr=False)
class Group:
    rows: np.ndarray  # of the records: all its boxes
    objects: np.ndarray  # of the records: the most confident box of each object, the most typical first
    name: str  # what it looks like, or else "group 3"
    called: str  # the detector's commonest label for it
    is_mixed: bool = False  # the boxes that are like no others
    is_taught: bool = False  # the head already knows it by this name

    @property
    def has_name(self) -> bool:
        return not (self.is_mixed or self.name.startswith("group "))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        name = f"{self.name} (already taught)" if self.is_taught else self.name
        return f"{name}, {len(self):,} box{'es' * (len(self) != 1)}, mostly called {self.called}"


class Looks(NamedTuple):
    """What a second network made of some crops."""

    vectors: Tensor
    beliefs: Tensor | None = None  # (N, V) in each of `words`
    words: list[str] | None = None


def mostly_called(records: Records, rows: np.ndarray) -> str:
    return records.detector.class_names[np.bincount(records.labels[rows]).argmax()]


def group_boxes(records: Records, flagged: np.ndarray, look: Callable[[np.ndarray], Looks | None]) -> list[Group]:
    """The most notable first. `look` is given rows of flagged boxes, and may have nothing to say."""
    rows = np.flatnonzero(flagged & records.finite())
    if not len(rows):
        return []
    rows, random = rows[records.image[rows].argsort(kind="stable")], np.random.default_rng(0)
    names = from_source(Source.MAP, records.views) or [LOGITS]

    def features(chosen: np.ndarray) -> Tensor:
        return torch.cat([normalize(records.views[name][chosen].nan_to_num()) for name in names], 1)

    sample = random.permutation(len(records))[:_SAMPLE]
    projection = Projection(features(sample))
    vectors = torch.cat([projection(features(part)) for part in np.array_split(rows, len(rows) // 8192 + 1)])
    object_of = np.unique(repeats(vectors, records.boxes[rows], records.image[rows]), return_inverse=True)[1]
    by_confidence = (-records.scores[rows]).argsort(kind="stable")
    shown = by_confidence[np.unique(object_of[by_confidence], return_index=True)[1]]
    vectors, confidences = vectors[shown], records.scores[rows[shown]]

    order = (random.random(len(shown)) / confidences**2).argsort()  # a sample that favours the confident
    looks = look(rows[shown[order[:_MAX_CROPS]]])
    core = order[: _MAX_CROPS if looks else MAX_LINKED]
    if looks is None:
        kind, space = "detector", vectors[core]
    elif looks.beliefs is None:
        kind, space = "pictures", normalize(normalize(looks.vectors) - normalize(looks.vectors).mean(0) / 2)
    else:
        kind, space = "words", normalize(looks.beliefs)
    group_of = np.empty(len(shown), int)
    group_of[core] = linked(space, _LIKENESS[kind])
    if len(rest := order[len(core) :]):
        group_of[rest] = group_of[core][nearest(vectors[rest], vectors[core])]

    company = flagged_around(vectors[core], projection(features(sample)), torch.from_numpy(flagged[sample]))
    notability = np.bincount(group_of[core], confidences[core] * company)
    is_large = (np.bincount(group_of) >= _SMALLEST) | (np.bincount(group_of[object_of]) >= 2 * _SMALLEST)
    ranked = [each for each in (-notability).argsort(kind="stable") if is_large[each]]
    members = [group_of == each for each in ranked[:_MAX_GROUPS]]
    members.append(~np.isin(group_of, ranked[:_MAX_GROUPS]))

    groups = []
    for number, own in enumerate(members, 1):
        if own.any():
            is_mixed, name = number == len(members), f"group {number}"
            if looks and looks.beliefs is not None and looks.words and not is_mixed:
                name = looks.words[int(looks.beliefs[own[core]].mean(0).argmax())]
            typical = (vectors[own] @ vectors[own].mean(0)).numpy() * confidences[own]
            boxes = np.sort(rows[own[object_of]])
            called = mostly_called(records, boxes)
            groups.append(
                Group(boxes, rows[shown[own][(-typical).argsort()]], "others" if is_mixed else name, called, is_mixed)
            )
    return groups
