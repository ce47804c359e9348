"""Running a detector over a data set, shard by shard."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from PIL.Image import Image
from torch import Tensor, distributed
from tqdm import tqdm

from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.views import SCENE_VIEWS, scene_of, views_of
from detector_ood.core.conditions import conditions_of
from detector_ood.core.defaults import ALTERED_IMAGES, MIN_CONFIDENCE
from detector_ood.core.detections import Detections
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.names import names_by_label
from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import EncoderSpec, load_recipe
from detector_ood.core.views import LOGITS, VIEWS, Source, from_source, needs_encoder
from detector_ood.data import Dataset, Sample
from detector_ood.data.alterations import ALTERABLE_MODES, altered
from detector_ood.data.load import open_dataset
from detector_ood.data.memory import from_memory
from detector_ood.records.matching import NOTHING, Matcher, Outcome, check_class_order, pair_up
from detector_ood.records.store import Manifest, PassingStore, RecordStore, Store

IMAGES_PER_SHARD = 64
MAY_BE_FAMILIAR = (Outcome.CORRECT, Outcome.UNLABELLED)
_EARLY_CHECK = 7
_T = TypeVar("_T")
_R = TypeVar("_R")
Columns = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Wanted:
    """What to extract."""

    class_names: Sequence[str] | None = None
    views: Collection[str] | None = None  # those that the detector lacks are done without
    encoder: EncoderSpec | None = None
    min_confidence: float = MIN_CONFIDENCE
    altered_images: int | None = ALTERED_IMAGES  # None: only if the data has labels, and so is likely for a fit
    unfamiliar: bool = False  # the data may have none of the detector's classes
    cropped: Collection[Outcome] = tuple(Outcome)  # the boxes that a second network sees; the others' view is zero


def describe(adapter: Adapter, class_names: Sequence[str] | None) -> DetectorInfo:
    names = names_by_label(adapter.class_names if class_names is None else class_names)
    if names is None:
        raise OODError(
            f"The detector carries no class names. Give `class_names` (--class-names), one for each of its "
            f"{adapter.label_count} labels in order, with the background if it has one."
        )
    if len(names) != adapter.label_count:
        raise OODError(
            f"The detector has {adapter.label_count} labels, but {len(names)} names were given: {listing(names)}. "
            "Name every label in order; in torchvision, label 0 is the background."
        )
    weights = fingerprint(adapter.weights()).tolist()
    kind = type(adapter.detector).__name__
    return DetectorInfo(kind, names, adapter.activation, adapter.class_columns, weights, adapter.preparation)


def dataset_for(
    adapter: Adapter, data: Any, split: str | None, preferred: Sequence[str], names: Sequence[str]
) -> Dataset:
    """From any kind of data that users hand over. `names` are those of the detector's labels."""
    if own_kind := adapter.dataset(data, split or next(iter(preferred), None)):
        return own_kind
    if isinstance(data, str | os.PathLike):
        return open_dataset(data, split, preferred)
    if split is not None:
        raise OODError(f"The split {split!r} cannot be chosen from images already at hand. Give it to `load_dataset`.")
    if isinstance(data, Dataset) and not data:
        raise OODError("The data has no images.")
    return data if isinstance(data, Dataset) else from_memory(data, names, adapter.arrays_are_bgr)


@dataclass(frozen=True)
class Extraction:
    """A detector and a data set that have passed every check that can be made before the detector starts."""

    adapter: Adapter
    dataset: Dataset
    image_ids: list[int]
    matcher: Matcher
    encoder: Encoder | None
    manifest: Manifest
    cropped: Collection[Outcome]

    @classmethod
    def plan(
        cls, detector: Any, data: Any, split: str | None, wanted: Wanted, preferred_splits: Sequence[str] = ()
    ) -> "Extraction":
        if not 0 < wanted.min_confidence < 1:
            raise OODError(f"The lowest confidence lies between 0 and 1, such as 0.2, not {wanted.min_confidence}.")
        adapter = adapter_for(detector)
        adapter.check_eval_mode()
        info = describe(adapter, wanted.class_names)
        dataset = dataset_for(adapter, data, split, preferred_splits, info.class_names)
        matcher = Matcher(info.class_names, dataset.class_names)
        if dataset.labelled and not (matcher.shares_a_class or wanted.unfamiliar):
            raise OODError(
                f"None of the data's classes ({listing(dataset.class_names)}) is among the detector's "
                f"({listing(info.class_names)}). Classes are matched by name: correct `class_names`, or rename the "
                "data's classes with `dataset.renamed({...})` (--rename OLD=NEW). To extract data of unknowns alone, "
                "pass --unfamiliar."
            )
        if strange := [name for name in wanted.views or () if name not in (*VIEWS, *adapter.views)]:
            raise OODError(f"There is no view {listing(strange)}. Choose from {listing(VIEWS)}.")
        views = {LOGITS, *from_source(Source.BOX), *(wanted.views or adapter.views)}
        names = [name for name in adapter.all_views if name in views]
        embed = Encoder(wanted.encoder or load_recipe("encoder").encoder) if needs_encoder(names) else None
        samples = tqdm(dataset.samples, "Checking images", delay=2, leave=False, disable=None)
        image_ids = list(_ahead(Sample.checked_id, samples))
        digest = xxhash.xxh3_128(repr((image_ids, dataset.labelled)).encode())
        for sample in dataset:
            digest.update(repr(sample.class_names).encode() + sample.boxes.tobytes() + sample.ignored.tobytes())
        shard_count = -(-len(dataset) // IMAGES_PER_SHARD)
        spec = embed.spec if embed else None
        manifest = Manifest(
            info,
            matcher.truth_names,
            names,
            spec,
            wanted.min_confidence,
            digest.hexdigest(),
            shard_count,
            ALTERED_IMAGES * dataset.labelled if wanted.altered_images is None else max(wanted.altered_images, 0),
        )
        return cls(adapter, dataset, image_ids, matcher, embed, manifest, wanted.cropped)

    def run(self, folder: StrPath | None, batch_size: int = 1) -> Store:
        """Write the missing shards. Under `torchrun`, processes that share the folder divide them among themselves."""
        if batch_size < 1:
            raise OODError(f"The batch size must be at least 1, not {batch_size}.")
        rank, world_size = _place_in_world() if folder else (0, 1)
        store = RecordStore.create_or_resume(folder, self.manifest) if folder else PassingStore(self.manifest)
        todo = [i for i in range(rank, self.manifest.shard_count, world_size) if not store.has_shard(i)]
        spans = {index: range(len(self.dataset))[index * IMAGES_PER_SHARD :][:IMAGES_PER_SHARD] for index in todo}
        total, begun = sum(map(len, spans.values())), replace(self, manifest=store.manifest)
        with tqdm(total=total, desc="Detecting", unit="image", disable=True if rank else None) as progress:
            for index, span in spans.items():
                paths = [str(self.dataset[each].image_path) for each in span]
                store.write_shard(index, begun._shard(span, batch_size, progress), paths)
                if index == _EARLY_CHECK and world_size == 1:  # so that a wrong order does not cost the whole run
                    self._check_class_order(store, range(index + 1))
        if world_size > 1:
            distributed.barrier()
        self._check_class_order(store)
        return store

    def _check_class_order(self, store: Store, shards: range | None = None) -> None:
        labels, truth, outcome = store.columns("labels", "truth", "outcome", shards=shards)
        check_class_order(labels, truth, outcome, self.manifest.truth_names)

    @cached_property
    def _alteration_seeds(self) -> dict[int, int]:
        """For the images that get an altered copy, spread evenly over the data."""
        count = min(self.manifest.altered_images, len(self.dataset))
        return {int(index): seed for seed, index in enumerate(np.linspace(0, len(self.dataset) - 1, count).round())}

    @torch.no_grad()
    def _shard(self, indices: range, batch_size: int, progress: "tqdm[Any]") -> dict[str, np.ndarray]:
        columns: Columns = defaultdict(list)
        batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        pictures = _ahead(lambda batch: [self._input(self.dataset[index]) for index in batch], batches)
        for batch, images in zip(batches, pictures, strict=True):
            for index, image, found in zip(batch, images, self._detect(images), strict=True):
                arrays = self._image(index, image, found)
                arrays["image"] = np.full(len(found), index - indices[0], dtype=np.int32)
                arrays["twin"][arrays["twin"] != NOTHING] += sum(map(len, columns[f"twins.{LOGITS}"]))
                for name, values in arrays.items():
                    columns[name].append(values)
            progress.update(len(batch))
        return {name: np.concatenate(parts) for name, parts in columns.items()}

    def _input(self, sample: Sample) -> Image | Tensor:
        if sample.held and self.adapter.takes_tensors and sample.held.pixels.dtype.kind == "f":
            return torch.from_numpy(sample.held.pixels.read()).permute(2, 0, 1).contiguous()
        return sample.picture(self.adapter.image_mode)

    def _altered(self, index: int, image: Image | Tensor) -> Image | None:
        if index not in self._alteration_seeds:
            return None
        if isinstance(image, Tensor):
            if len(image) not in (1, 3, 4) or not 0 <= image.min() <= image.max() <= 255:  # no camera's picture
                return None
            image = self.dataset[index].picture(self.adapter.image_mode)
        return altered(image, self._alteration_seeds[index]) if image.mode in ALTERABLE_MODES else None

    def _detect(self, images: Sequence[Any]) -> list[Detections]:
        views, least = [*self.manifest.views, *SCENE_VIEWS], self.manifest.min_confidence
        return [each[each.scores >= least] for each in self.adapter.checked(self.adapter.detect(images, views, least))]

    def _image(self, index: int, image: Image | Tensor, found: Detections) -> dict[str, np.ndarray]:
        sample, labels = self.dataset[index], found.labels.int().cpu().numpy()
        size = image.shape[:0:-1] if isinstance(image, Tensor) else image.size
        boxes = found.boxes.float().cpu().numpy().clip(0, np.array(size * 2, dtype=np.float32))
        outcome, truth, lies_on = self.matcher(boxes, labels, sample)
        if not self.dataset.labelled:
            outcome[:] = Outcome.UNLABELLED
        arrays = {
            "boxes": boxes,
            "scores": found.scores.float().cpu().numpy(),
            "labels": labels,
            "outcome": outcome.astype(np.int8),
            "truth": truth.astype(np.int32),
            "object": lies_on.astype(np.int32),
            "twin": np.full(len(found), NOTHING, dtype=np.int32),
            "image_ids": np.array([self.image_ids[index]]),
            "scenes": scene_of(found, sample.picture)[None].half().cpu().numpy(),
            "conditions": conditions_of(found)[None],
            "unknown_objects": np.array([self.matcher.unknown_objects(sample)], dtype=np.int32),
        }
        cropped = torch.from_numpy(np.isin(outcome, list(self.cropped)))
        views = views_of([found], self.manifest.views, self.encoder, cropped)
        twins, familiar = {name: view[:0] for name, view in views.items()}, np.isin(outcome, MAY_BE_FAMILIAR)
        if familiar.any() and (copy := self._altered(index, image)):
            [again] = self._detect([copy])
            ours, theirs = pair_up(
                boxes[familiar], labels[familiar], again.boxes.float().cpu().numpy(), again.labels.cpu().numpy()
            )
            arrays["twin"][np.flatnonzero(familiar)[ours]] = range(len(ours))
            twins = views_of([again[torch.from_numpy(theirs)]], self.manifest.views, self.encoder)
        for kind, each in (("views", views), ("twins", twins)):
            arrays |= {f"{kind}.{name}": view.cpu().numpy() for name, view in each.items()}
        return arrays


def _ahead(function: Callable[[_T], _R], items: Iterable[_T], depth: int = 4) -> Iterator[_R]:
    """`map`, with a few results made ahead on threads, so that decoding overlaps detection."""
    with ThreadPoolExecutor(depth) as pool:
        pending: deque[Future[_R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _place_in_world() -> tuple[int, int]:
    if "TORCHELASTIC_RUN_ID" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=timedelta(days=7))  # after a resume, shares are uneven
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
