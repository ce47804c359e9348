"""Detections with their views and outcomes, as parallel arrays."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.files import StrPath
from detector_ood.core.inputs import checked_boxes
from detector_ood.core.provenance import DetectorInfo, Provenance
from detector_ood.core.recipe import EncoderSpec
from detector_ood.core.views import LOGITS, finite_rows, needs_encoder
from detector_ood.records.matching import count_outcomes, describe_outcomes
from detector_ood.records.store import COLUMNS, RecordStore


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

        return Records.read(RecordStore.open(path), views)

    @staticmethod
    def read(store: RecordStore, views: Collection[str] | None = None, keep: np.ndarray | None = None) -> "Records":
        """The rows of the mask `keep`, or all. The logits are always read, and views that the store lacks never."""
        manifest = store.manifest
        names = [name for name in manifest.views if views is None or name in (LOGITS, *views)]
        arrays, image_ids, image_paths = store.rows([*COLUMNS, *(f"views.{name}" for name in names)], keep)
        return Records(
            **{name: arrays[name] for name in COLUMNS},
            views={name: torch.from_numpy(arrays[f"views.{name}"]) for name in names},
            image_ids=image_ids,
            image_paths=image_paths,
            detector=manifest.detector,
            truth_names=manifest.truth_names,
            encoder=manifest.encoder,
        )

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
        return replace(self, views={name: view for name, view in self.views.items() if name in (LOGITS, *views)})

    def finite(self) -> np.ndarray:
        """Which boxes have only finite values in their views."""
        return finite_rows(self.views).numpy()

    def provenance(self, subject: str) -> Provenance:
        """`subject` is what messages call these records."""
        return Provenance(subject, self.detector, self.encoder if needs_encoder(self.views) else None, self.image_ids)

    def as_boxes(self) -> Boxes:
        # Roboflow calls each augmented copy `NAME.rf.HASH.jpg`. Held out apart, they would vouch for each other.
        first: dict[str, int] = {}
        photos = [
            first.setdefault(path.partition(".rf.")[0], id_)
            for path, id_ in zip(self.image_paths, self.image_ids, strict=True)
        ]
        by_box = torch.from_numpy(np.array(photos)[self.image])
        return checked_boxes(self.views, self.labels, self.image_ids[self.image], by_box)

    def join(self, other: "Records") -> "Records":
        """The boxes of both, as from one data set."""
        self.provenance("the first records").check_alike(other.provenance("the second"))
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
