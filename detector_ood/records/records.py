"""Detections with their views and outcomes, as parallel arrays."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.defaults import MIN_CONFIDENCE
from detector_ood.core.files import StrPath
from detector_ood.core.provenance import DetectorInfo, Provenance
from detector_ood.core.recipe import EncoderSpec
from detector_ood.core.views import LOGITS, finite_rows, needs_encoder
from detector_ood.records.matching import NOTHING, count_outcomes, describe_outcomes
from detector_ood.records.store import COLUMNS, IMAGE_COLUMNS, RecordStore, Store


@dataclass(frozen=True, repr=False)
class Records:
    """One row a box, except where a field says otherwise. Those that may be None are so in records of format 1."""

    boxes: np.ndarray  # xyxy, pixels
    scores: np.ndarray  # the detector's confidence
    labels: np.ndarray
    outcome: np.ndarray  # an `Outcome`
    truth: np.ndarray  # the class of the object under the box, as an index into `truth_names`, or -1
    image: np.ndarray  # an index into `image_ids` and `image_paths`
    views: dict[str, Tensor]
    image_ids: np.ndarray  # one an image: the hash of its file
    image_paths: list[str]
    detector: DetectorInfo
    truth_names: list[str] = field(default_factory=list)
    encoder: EncoderSpec | None = None
    min_confidence: float = MIN_CONFIDENCE
    object: np.ndarray | None = None  # which of its image's labelled objects the box lies on, or -1
    twin: np.ndarray | None = None  # the same box in an altered copy of the image, as a row of `twin_views`, or -1
    twin_views: dict[str, Tensor] = field(default_factory=dict)
    scenes: np.ndarray | None = None  # one an image: its features averaged over all of it
    unknown_objects: np.ndarray | None = None  # one an image: its labelled objects of classes that the detector lacks
    conditions: np.ndarray | None = None  # one an image: its size, brightness, sharpness and colour

    @staticmethod
    def load(path: StrPath, views: Collection[str] | None = None) -> "Records":
        """Read a folder that `extract` wrote, with all its views or only some."""
        return Records.read(RecordStore.open(path), views)

    @staticmethod
    def read(store: Store, views: Collection[str] | None = None, keep: np.ndarray | None = None) -> "Records":
        """The rows of the mask `keep`, or all. The logits are always read, and views that the store lacks never."""
        manifest = store.manifest
        names = [name for name in manifest.views if views is None or name in (LOGITS, *views)]
        arrays, image_paths = store.rows(names, keep)
        own, twins = (
            {name: torch.from_numpy(arrays.pop(key)) for name in names if (key := f"{kind}.{name}") in arrays}
            for kind in ("views", "twins")
        )
        columns: dict[str, Any] = arrays
        return Records(
            **columns,
            views=own,
            twin_views=twins,
            image_paths=image_paths,
            detector=manifest.detector,
            truth_names=manifest.truth_names,
            encoder=manifest.encoder,
            min_confidence=manifest.min_confidence,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __bool__(self) -> bool:
        return True  # records without a box are still records

    def __getitem__(self, rows: Any) -> "Records":
        if not isinstance(rows, slice):
            rows = np.atleast_1d(rows.numpy() if torch.is_tensor(rows) else rows)
            rows = rows if rows.size else rows.astype(int)
        columns = {name: values[rows] for name in COLUMNS if (values := getattr(self, name)) is not None}
        return replace(self, **columns, views={name: view[rows] for name, view in self.views.items()})

    def __repr__(self) -> str:
        return (
            f"Records({len(self.image_ids):,} images; {describe_outcomes(self.outcome)}; views {', '.join(self.views)})"
        )

    def counts(self) -> dict[str, int]:
        return count_outcomes(self.outcome)

    def only(self, views: Collection[str]) -> "Records":
        """Without the views that are not named. The logits stay."""
        return replace(self, views={name: view for name, view in self.views.items() if name in (LOGITS, *views)})

    def finite(self) -> np.ndarray:
        """Which boxes have only finite values in their views."""
        return finite_rows(self.views).numpy()

    def provenance(self, subject: str) -> Provenance:
        """`subject` is what messages call these records."""
        encoder = self.encoder if needs_encoder(self.views) else None
        return Provenance(subject, self.detector, encoder, self.image_ids[np.unique(self.image)])

    def join(self, other: "Records") -> "Records":
        """The boxes of both, as from one data set. What only one of them has is left out."""
        self.provenance("the first records").check_alike(other.provenance("the second"))
        names = self.truth_names + [name for name in other.truth_names if name not in self.truth_names]
        truth = np.array([*map(names.index, other.truth_names), NOTHING])[other.truth]
        twin_count = len(next(iter(self.twin_views.values()), ()))
        twin = None if other.twin is None else np.where(other.twin == NOTHING, NOTHING, other.twin + twin_count)
        other = replace(other, truth=truth, image=other.image + len(self.image_ids), twin=twin)
        columns: dict[str, Any] = {}
        for name in (*COLUMNS, *IMAGE_COLUMNS):
            parts = getattr(self, name), getattr(other, name)
            columns[name] = None if any(part is None for part in parts) else np.concatenate(parts)
        for name in ("views", "twin_views"):
            ours, theirs = getattr(self, name), getattr(other, name)
            columns[name] = {view: torch.cat([ours[view], theirs[view]]) for view in ours if view in theirs}
        lowest = max(self.min_confidence, other.min_confidence)
        return replace(
            self, **columns, image_paths=self.image_paths + other.image_paths, truth_names=names, min_confidence=lowest
        )
