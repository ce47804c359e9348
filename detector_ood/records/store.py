"""Records on disk: a folder with `records.json` and one safetensors file for each shard of images."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath, read_text, write_whole
from detector_ood.core.provenance import DetectorInfo, Provenance
from detector_ood.core.recipe import EncoderSpec
from detector_ood.core.spill import Spill
from detector_ood.core.versions import decode_versioned
from detector_ood.records.matching import NOTHING, describe_outcomes
from detector_ood.records.shards import Shard, SpiltShard, opened_shard, write_shard

FORMAT_VERSION = 2
MANIFEST = "records.json"
COLUMNS = ("boxes", "scores", "labels", "outcome", "truth", "image", "object", "twin")
IMAGE_COLUMNS = ("image_ids", "scenes", "unknown_objects", "conditions")
_SINCE_FORMAT_2 = ("object", "twin", "scenes", "unknown_objects", "conditions", "support")


class Manifest(msgspec.Struct, frozen=True):
    detector: DetectorInfo
    truth_names: list[str]
    views: list[str]
    encoder: EncoderSpec | None
    min_confidence: float
    data_digest: str  # of the images and their labels, in order
    shard_count: int
    altered_images: int = 0
    format_version: int = FORMAT_VERSION


def is_store(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path, MANIFEST).is_file()


class Store(ABC):
    manifest: Manifest

    @abstractmethod
    def has_shard(self, index: int) -> bool: ...
    @abstractmethod
    def write_shard(self, index: int, arrays: Mapping[str, np.ndarray], image_paths: list[str]) -> None: ...
    @abstractmethod
    def _shard(self, index: int) -> AbstractContextManager[Shard]: ...

    def columns(self, *names: str, shards: range | None = None) -> list[np.ndarray]:
        """Whole columns, without the memory that the views would take."""
        parts, images = [], 0
        for index in shards or range(self.manifest.shard_count):
            with self._shard(index) as shard:
                parts.append([shard.array(name) + images if name == "image" else shard.array(name) for name in names])
                images += shard.shape("image_ids")[0]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def summary(self) -> str:
        return f"{describe_outcomes(*self.columns('outcome'))}; views {', '.join(self.manifest.views)}"

    def view_widths(self) -> dict[str, int]:
        with self._shard(0) as shard:
            return {name: shard.shape(f"views.{name}")[1] for name in self.manifest.views}

    def rows(self, views: Sequence[str], keep: np.ndarray | None) -> tuple[dict[str, np.ndarray], list[str]]:
        """The arrays with these views, in the rows of the mask `keep` or in all; and every image's path."""
        total = len(self.columns("outcome")[0]) if keep is None else int(keep.sum())
        absent = _SINCE_FORMAT_2 if self.manifest.format_version == 1 else ()
        keys = [key for key in (*COLUMNS, *(f"views.{name}" for name in views)) if key not in absent]
        arrays: dict[str, np.ndarray] = {}  # filled in place, so that the views are in memory once
        others: dict[str, list[np.ndarray]] = defaultdict(list)
        paths: list[str] = []
        read = filled = twins = 0
        for index in range(self.manifest.shard_count):
            with self._shard(index) as shard:
                count = shard.shape("outcome")[0]
                rows = np.arange(count) if keep is None else np.flatnonzero(keep[read : read + count])
                own = {key: shard.array(key)[rows] for key in keys}
                own["image"] += len(paths)
                if "twin" in own:
                    paired = own["twin"] != NOTHING
                    for name in views:
                        others[f"twins.{name}"].append(shard.array(f"twins.{name}")[own["twin"][paired]])
                    own["twin"][paired] = twins + np.arange(paired.sum())
                    twins += int(paired.sum())
                for key, values in own.items():
                    if key not in arrays:
                        arrays[key] = np.empty((total, *values.shape[1:]), values.dtype)
                    arrays[key][filled : filled + len(rows)] = values
                for key in IMAGE_COLUMNS:
                    if key not in absent and key in shard:
                        others[key].append(shard.array(key))
                paths += shard.image_paths
            read, filled = read + count, filled + len(rows)
        return arrays | {key: np.concatenate(parts) for key, parts in others.items()}, paths


class PassingStore(Store):
    """Records that nobody asked to keep."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self._spill = manifest, Spill()
        self._shards: dict[int, SpiltShard] = {}

    def has_shard(self, index: int) -> bool:
        return index in self._shards

    def write_shard(self, index: int, arrays: Mapping[str, np.ndarray], image_paths: list[str]) -> None:
        self._shards[index] = SpiltShard({name: self._spill.put(each) for name, each in arrays.items()}, image_paths)

    def _shard(self, index: int) -> AbstractContextManager[Shard]:
        return nullcontext(self._shards[index])


@dataclass(frozen=True)
class RecordStore(Store):
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: StrPath) -> "RecordStore":
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise OODError(f"{folder} holds no records. Make them with `detector-ood extract`.")
        return cls(Path(folder), decode_versioned(read_text(path), Manifest, FORMAT_VERSION, path))

    @classmethod
    def create_or_resume(cls, folder: StrPath, manifest: Manifest) -> "RecordStore":
        if not Path(folder, MANIFEST).exists():
            if any(Path(folder).glob("shard-*.safetensors")):
                raise OODError(f"{folder} has shards but no {MANIFEST}. Delete it, or choose another folder.")
            write_whole(Path(folder, MANIFEST), msgspec.json.encode(manifest))
        store = cls.open(folder)
        earlier = store.manifest
        store.provenance.check_weights(manifest.detector.fingerprint)
        store.provenance.check_preparation(manifest.detector.preparation, "this run")
        if earlier.format_version == 1:  # it is finished as it was begun
            views = [name for name in manifest.views if name not in _SINCE_FORMAT_2]
            manifest = msgspec.structs.replace(manifest, views=views, altered_images=0)
        settings = ("truth_names", "views", "encoder", "min_confidence", "data_digest", "shard_count", "altered_images")
        if changed := [name for name in settings if getattr(earlier, name) != getattr(manifest, name)]:
            what = "images or labels" if "data_digest" in changed else f"settings ({listing(changed)})"
            raise OODError(
                f"{folder} holds records of other data or settings: the {what} differ. Choose another folder."
            )
        return store

    @property
    def provenance(self) -> Provenance:
        return Provenance(f"the records in {self.folder}", self.manifest.detector, self.manifest.encoder)

    def shard_path(self, index: int) -> Path:
        return self.folder / f"shard-{index:06}.safetensors"

    def has_shard(self, index: int) -> bool:
        return self.shard_path(index).exists()

    def write_shard(self, index: int, arrays: Mapping[str, np.ndarray], image_paths: list[str]) -> None:
        write_shard(self.shard_path(index), f"{self.manifest.data_digest} {index}", arrays, image_paths)

    def _shard(self, index: int) -> AbstractContextManager[Shard]:
        return opened_shard(self.shard_path(index), f"{self.manifest.data_digest} {index}")
