"""Detections with their views and outcomes, as parallel arrays."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from detector_ood.capture.fingerprint import difference
from detector_ood.errors import OODError
from detector_ood.files import StrPath
from detector_ood.recipe import EncoderSpec
from detector_ood.records.matching import count_outcomes, describe_outcomes

COLUMNS = ("boxes", "scores", "labels", "outcome", "truth", "image")


def finite_rows(views: Iterable[Tensor]) -> Tensor:
    return torch.stack([view.sum(1) for view in views]).isfinite().all(0)


class DetectorInfo(msgspec.Struct, frozen=True):
    """Which detector made the records that a flow was fitted on."""

    name: str
    class_names: list[str]
    activation: str
    class_columns: tuple[int, int]  # the range of logits that are classes
    fingerprint: list[list[float]]

    @property
    def first_class(self) -> int:
        """The lowest label that is a class, and not the background."""
        start, stop = self.class_columns
        return len(self.class_names) - (stop - start)

    def difference(self, fingerprint: Sequence[Sequence[float]] | np.ndarray) -> str | None:
        return difference(np.array(self.fingerprint, dtype=np.float32), np.array(fingerprint, dtype=np.float32))


@dataclass(frozen=True, repr=False)
class Records:
    """One row a box, except for `image_ids` and `image_paths`, which have one an image."""

    boxes: np.ndarray  # xyxy, pixels
    scores: np.ndarray  # the detector's confidence
    labels: np.ndarray
    outcome: np.ndarray  # an `Outcome`
    truth: np.ndarray  # the object under the box, as an index into `truth_names`, or -1
    image: np.ndarray  # an index into `image_ids` and `image_paths`
    views: dict[str, Tensor]
    image_ids: np.ndarray  # hashes of the image files
    image_paths: list[str]
    detector: DetectorInfo
    truth_names: list[str] = field(default_factory=list)
    encoder: EncoderSpec | None = None

    @staticmethod
    def load(path: StrPath, views: Collection[str] | None = None) -> "Records":
        """Read a folder that `extract` wrote, with all its views or only some."""
        from detector_ood.records.store import RecordStore

        return RecordStore.open(path).load(views)

    def __len__(self) -> int:
        return len(self.labels)

    def __bool__(self) -> bool:
        return True  # records without a box are still records

    def __getitem__(self, rows: np.ndarray) -> "Records":
        columns = {name: getattr(self, name)[rows] for name in COLUMNS}
        return replace(self, **columns, views={name: view[rows] for name, view in self.views.items()})

    def __repr__(self) -> str:
        return (
            f"Records({len(self.image_ids):,} images; {describe_outcomes(self.outcome)}; views {', '.join(self.views)})"
        )

    def counts(self) -> dict[str, int]:
        return count_outcomes(self.outcome)

    def only(self, views: Collection[str]) -> "Records":
        """Without the views that are not named. The logits stay."""
        return replace(self, views={name: view for name, view in self.views.items() if name in ("logits", *views)})

    def finite(self) -> np.ndarray:
        """Which boxes have only finite values in their views."""
        return finite_rows(self.views.values()).numpy()

    def join(self, other: "Records") -> "Records":
        """The boxes of both, as from one data set."""
        if reason := self.detector.difference(other.detector.fingerprint):
            raise OODError(f"The two sets of records come from different detectors: for the second, {reason}.")
        names = self.truth_names + [name for name in other.truth_names if name not in self.truth_names]
        truth = np.array([*map(names.index, other.truth_names), -1])[other.truth]
        other = replace(other, truth=truth, image=other.image + len(self.image_ids))
        shared = [name for name in self.views if name in other.views]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in (*COLUMNS, "image_ids")
        }
        return replace(
            self,
            **columns,
            views={name: torch.cat([self.views[name], other.views[name]]) for name in shared},
            image_paths=self.image_paths + other.image_paths,
            truth_names=names,
        )
