"""Turning the arguments that name a detector and data into records."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from detector_ood.api.extract import extract
from detector_ood.api.sources import TRAIN_SPLITS
from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.cli.detectors import load_detector
from detector_ood.cli.options import comma_list, pairs
from detector_ood.core.defaults import ALTERED_IMAGES, MIN_CONFIDENCE
from detector_ood.core.errors import OODError
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.recipe import EncoderSpec
from detector_ood.data.load import open_dataset
from detector_ood.records.records import Records
from detector_ood.records.store import RecordStore, is_store


class Sources:
    """Loads the detector only if some data is not records yet, and only after that data has been read."""

    def __init__(
        self,
        detector: str | None,
        class_names: str | None,
        rename: list[str] | None,
        device: str | None,
        skip_missing: bool = False,
    ) -> None:
        self._detector, self._device, self._skip_missing = detector, device, skip_missing
        self._class_names = comma_list(class_names) if class_names else None
        self._rename = pairs(rename or [])
        self.settled_names: Sequence[str] | None = None  # those of a head or of records, which new records must share

    @cached_property
    def _loaded(self) -> tuple[Adapter, Sequence[str] | None]:
        if self._detector is None:
            raise OODError("Name the detector with --detector, or give a folder of records that `extract` wrote.")
        detector, names = load_detector(self._detector, self._device)
        return adapter_for(detector), names

    @property
    def adapter(self) -> Adapter:
        return self._loaded[0]

    @cached_property
    def fingerprint(self) -> Any:
        return fingerprint(self.adapter.weights())

    def class_names(self) -> Sequence[str] | None:
        return self._class_names or self.settled_names or self._loaded[1] or self.adapter.class_names

    def dataset(self, path: Path, split: str | None, preferred: Sequence[str] = (), unfamiliar: bool = False) -> Any:
        own_kind = self.adapter.dataset(path, split or next(iter(preferred), None)) if path.suffix == ".py" else None
        dataset = own_kind or open_dataset(path, split, preferred, self._skip_missing)
        rename = {old: new for old, new in self._rename.items() if not unfamiliar or old in dataset.class_names}
        return dataset.renamed(rename) if rename else dataset

    def are_records(self, path: Path, split: str | None = None) -> bool:
        """Whether `path` holds records, which must then fit the other arguments."""
        if not is_store(path):
            return False
        store = RecordStore.open(path)
        made_by = store.manifest.detector
        if split or self._rename or self._class_names not in (None, made_by.class_names):
            raise OODError(f"{path} holds records, whose split and class names are settled. Give those to `extract`.")
        if self._detector:
            store.provenance.check_weights(self.fingerprint)
            store.provenance.check_preparation(self.adapter.preparation, "this detector")
        self.settled_names = made_by.class_names
        return True

    def later(
        self,
        path: Path,
        split: str | None,
        preferred: Sequence[str],
        views: Collection[str] | None,
        encoder: EncoderSpec | None,
        unfamiliar: bool = False,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> Callable[[], Records]:
        """Check the data now and make its records later, so that a slip in one source costs no work on another."""
        if self.are_records(path, split):
            return lambda: Records.load(path, views)
        data = self.dataset(path, split, preferred, unfamiliar)
        options: dict[str, Any] = {"unfamiliar": unfamiliar, "min_confidence": min_confidence}
        options["altered_images"] = ALTERED_IMAGES * (preferred == TRAIN_SPLITS)  # only a fit has use for them
        return lambda: extract(
            self.adapter, data, class_names=self.class_names(), views=views, encoder=encoder, **options
        )
