"""Ultralytics' `Results`, with the fields in everything that they show and write."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou
from ultralytics.engine.results import Boxes, Results
from ultralytics.utils.plotting import colors

from detector_ood.core.scores import ALL_FIELDS, LOOKS_LIKE, TRACK_FIELD, VIEWS_FIELD, map_fields, rows_of

_RED = 6  # in Ultralytics' palette


class ScoredResults(Results):
    """The fields follow their boxes through indexing, tracking, `update`, `.cpu()` and `.numpy()`."""

    boxes: Any
    names: dict[int, str]
    is_ood: Any
    _scored_rows: Any

    def attach(self, fields: dict[str, Any], rows: Any = None) -> None:
        """Fields for the present boxes, or for the earlier `rows` of which those are some."""
        self.__dict__.update(fields, _scored_rows=self.boxes.data if rows is None else rows)

    def __getattribute__(self, name: str) -> Any:
        return self._fields[name] if name in ALL_FIELDS and name in vars(self) else super().__getattribute__(name)

    @property
    def _fields(self) -> dict[str, Any]:
        """Trackers and users put other boxes in place. One that was not among the old ones is not judged."""
        if self.boxes is not None and self.boxes.data is not self._scored_rows:
            rows = old_rows(self._scored_rows, self.boxes.data)
            for name in set(ALL_FIELDS) & vars(self).keys():
                self.attach(
                    map_fields(partial(_taken, rows=rows, blank=int(name == "ood_p_value")), {name: vars(self)[name]})
                )
        return {name: vars(self)[name] for name in ALL_FIELDS if name in vars(self)}

    @property
    def _verdicts(self) -> Any:
        return self._fields.get(TRACK_FIELD, self.is_ood)

    def _apply(self, fn: str, *args: Any, **kwargs: Any) -> "ScoredResults":
        def converted(values: Any) -> Any:
            if fn == "__getitem__":
                rows = torch.arange(len(values), device=getattr(args[0], "device", None))[args[0]]
                return rows_of(values, rows.reshape(-1))
            if isinstance(values, np.ndarray) and (values.dtype.kind == "U" or fn in ("cpu", "numpy")):
                return values
            moved = getattr(torch.as_tensor(values), fn)(*args, **kwargs)
            return moved.to(values.dtype) if isinstance(moved, Tensor) and values.dtype == torch.bool else moved

        result = super()._apply(fn, *args, **kwargs)
        result.__class__ = ScoredResults
        result.attach(map_fields(converted, self._fields))
        return result

    def summary(self, normalize: bool = False, decimals: int = 5) -> list[dict[str, Any]]:
        """Also behind `to_json`, `to_csv` and `to_df`."""
        rows = super().summary(normalize, decimals)
        for name, values in self._fields.items():
            for row, value in zip(rows, () if name == VIEWS_FIELD else values.tolist(), strict=False):
                row[name] = float(f"{value:.{max(decimals, 1)}g}") if isinstance(value, float) else value
        return rows

    def verbose(self) -> str:
        flagged = int(self._verdicts.sum())
        return super().verbose() + (f"{flagged} unknown, " if flagged else "")

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """Also behind `show` and `save`. A flagged box is drawn as a class of its own, in red."""
        shown, data = copy.copy(self), torch.as_tensor(self.boxes.data).float().clone()
        shown.__class__, shown.names = Results, dict(self.names)
        for row in torch.as_tensor(self._verdicts).nonzero()[:, 0].tolist():
            word = vars(self)[LOOKS_LIKE][row] if LOOKS_LIKE in vars(self) else ""
            label = colors.n * (max(self.names) + 1 + row) + _RED
            shown.names[label] = f"UNKNOWN{f' {word}?' * bool(word)} ({self.names[int(data[row, -1])]})"
            data[row, -1] = label
        shown.boxes = Boxes(data, self.orig_shape)
        return shown.plot(*args, **kwargs)


def old_rows(old: Any, new: Any) -> Tensor:
    """Each new box's row among the old ones, known by its corners, its confidence or its place; or -1."""
    before, after = (torch.as_tensor(each).detach().cpu().float() for each in (old, new))
    if not len(before):
        return torch.full((len(after),), -1)
    distance = (after[:, None, :4] - before[:, :4]).abs().sum(2)
    same_corners, same_confidence = distance == 0, after[:, -2, None] == before[:, -2]
    in_place = torch.eye(len(after)) if len(after) == len(before) else 0
    same_class = after[:, -1, None] == before[:, -1]
    only_moved = in_place * same_class * (box_iou(after[:, :4], before[:, :4]) > 0.5)
    best = (
        16 * same_corners + 8 * same_confidence + 4 * only_moved + 2 * same_class + in_place + 1 / (2 + distance)
    ).max(1)
    return torch.where(best.values >= 4, best.indices, -1)


def _taken(values: Any, rows: Tensor, blank: int) -> Any:
    if isinstance(values, Tensor):
        return torch.cat([values, values.new_full((1, *values.shape[1:]), blank)])[rows]
    filler = np.ones if blank else np.zeros
    return np.concatenate([values, filler((1, *values.shape[1:]), values.dtype)])[rows.numpy()]
