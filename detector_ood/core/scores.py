"""What a head says about some boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

FIELDS = ("ood_log_likelihood", "ood_p_value", "is_ood")
LOOKS_LIKE, VIEWS_FIELD = "ood_looks_like", "ood_views"
TRACK_FIELD = "track_is_ood"
ALL_FIELDS = (*FIELDS, LOOKS_LIKE, VIEWS_FIELD, TRACK_FIELD)


def map_fields(function: Callable[..., Any], *fields: Mapping[str, Any]) -> dict[str, Any]:
    """`function` of each field's arrays, also of those in the dictionary of views."""
    return {
        name: (partial(map_fields, function) if isinstance(first, Mapping) else function)(
            *(each[name] for each in fields)
        )
        for name, first in fields[0].items()
    }


def rows_of(values: Any, rows: Any) -> Any:
    """Of a tensor or an array, by an index of either kind."""
    return values[rows.cpu().numpy() if torch.is_tensor(rows) and not torch.is_tensor(values) else rows]


@dataclass(frozen=True)
class Scores:
    """One value a box."""

    view_names: Sequence[str]
    log_likelihood: Tensor  # higher is more familiar; always finite
    p_value: Tensor  # the share of held-out familiar boxes that score as low or lower
    is_ood: Tensor
    parts: Tensor  # (N, V): what each of `view_names` adds to `log_likelihood`
    looks_like: np.ndarray | None = None  # a taught name or one from the recipe `words`, and otherwise ""
    views: dict[str, Tensor] | None = None  # those that the user asked to have returned

    def __len__(self) -> int:
        return len(self.is_ood)

    def __getitem__(self, rows: Any) -> "Scores":
        total, p_value, is_ood, parts = (
            each[rows] for each in (self.log_likelihood, self.p_value, self.is_ood, self.parts)
        )
        names = None if self.looks_like is None else rows_of(self.looks_like, rows)
        views = self.views and {key: each[rows] for key, each in self.views.items()}
        return Scores(self.view_names, total, p_value, is_ood, parts, names, views)

    @property
    def judged(self) -> Tensor:
        """The boxes that the false-alarm rate is about. The others are weaker than any that the head was fitted on."""
        return self.p_value < 1

    def fields(self) -> dict[str, Any]:
        """The three fields, and any name or views, as they are called in a detector's output."""
        fields: dict[str, Any] = dict(zip(FIELDS, (self.log_likelihood, self.p_value, self.is_ood), strict=True))
        others = {LOOKS_LIKE: self.looks_like, VIEWS_FIELD: self.views}
        return fields | {name: values for name, values in others.items() if values is not None}

    def shares(self) -> dict[str, Tensor]:
        """Why a box was flagged: each view's share of what lowers its log-likelihood. They add up to one."""
        against = self.parts.neg().nan_to_num(1e30, 1e30, 1e30).clamp(1e-30, 1e30)
        return dict(zip(self.view_names, (against / against.sum(1, keepdim=True)).unbind(1), strict=True))

    def among(self, judged: Tensor) -> "Scores":
        """These scores at the true places of a mask. The boxes at the others are not judged, and never flagged."""

        def spread(values: Tensor, elsewhere: float) -> Tensor:
            return values.new_full((len(judged), *values.shape[1:]), elsewhere).index_put_((judged,), values)

        names = self.looks_like
        if names is not None:
            names = np.zeros(len(judged), names.dtype)
            names[judged.cpu().numpy()] = self.looks_like
        columns = spread(self.log_likelihood, 0), spread(self.p_value, 1), spread(self.is_ood, 0), spread(self.parts, 0)
        return Scores(self.view_names, *columns, names)

    def split(self, counts: list[int]) -> list["Scores"]:
        if len(counts) == 1:
            return [self]
        ends = list(accumulate(counts))
        return [self[end - count : end] for end, count in zip(ends, counts, strict=True)]
