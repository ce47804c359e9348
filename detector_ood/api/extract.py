"""Running a detector over a data set, once."""

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import distributed
from tqdm import tqdm

from detector_ood.capture.adapter import Adapter, adapter_for
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.views import views_of
from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath
from detector_ood.core.fingerprint import fingerprint
from detector_ood.core.provenance import DetectorInfo
from detector_ood.core.recipe import EncoderSpec, load_recipe
from detector_ood.core.views import LOGITS, VIEWS, Source, from_source, needs_encoder
from detector_ood.data import Dataset, Sample, read_image
from detector_ood.data.images import checked_image_id
from detector_ood.data.load import open_dataset
from detector_ood.records.matching import MIN_CONFIDENCE, Matcher, Outcome, check_class_order
from detector_ood.records.records import Records
from detector_ood.records.store import Manifest, RecordStore

IMAGES_PER_SHARD = 64
_EARLY_CHECK = 7
_T = TypeVar("_T")
_R = TypeVar("_R")


def extract(
    detector: Any,
    data: Any,
    out: StrPath | None = None,
    *,
    split: str | None = None,
    class_names: Sequence[str] | None = None,
    views: Collection[str] | None = None,
    encoder: EncoderSpec | None = None,
    batch_size: int = 1,
    unfamiliar: bool = False,
) -> Records:
    """Detect on every image of `data` (a path or a `Dataset`), and match the boxes with its labels.

    With `out`, the records are also kept in that folder, and a run that was cut short goes on where it stopped.
    `views` defaults to all of the detector's own; add "encoder" for the second network. `unfamiliar` allows
    data that has none of the detector's classes, which is otherwise taken for a slip.
    """
    with tempfile.TemporaryDirectory() as scratch:
        extraction = Extraction.plan(detector, data, split, class_names, views, encoder, (), unfamiliar)
        return Records.read(extraction.run(out or scratch, batch_size, shared=out is not None))


def describe(adapter: Adapter, class_names: Sequence[str] | None) -> DetectorInfo:
    names = adapter.class_names if class_names is None else class_names
    if names is None:
        raise OODError(
            f"The detector carries no class names. Give `class_names` (--class-names), one for each of its "
            f"{adapter.label_count} labels in order, with the background if it has one."
        )
    if isinstance(names, str) or len(names) != adapter.label_count:
        raise OODError(
            f"The detector has {adapter.label_count} labels, but {len(names)} names were given: {listing(names)}. "
            "Name every label in order; in torchvision, label 0 is the background."
        )
    weights = fingerprint(adapter.weights()).tolist()
    kind = type(adapter.detector).__name__
    return DetectorInfo(kind, list(map(str, names)), adapter.activation, adapter.class_columns, weights)


@dataclass(frozen=True)
class Extraction:
    """A detector and a data set that have passed every check that can be made before the detector starts."""

    adapter: Adapter
    dataset: Dataset
    image_ids: list[int]
    matcher: Matcher
    encoder: Encoder | None
    manifest: Manifest

    @classmethod
    def plan(
        cls,
        detector: Any,
        data: Any,
        split: str | None,
        class_names: Sequence[str] | None,
        views: Collection[str] | None,
        encoder: EncoderSpec | None = None,
        preferred_splits: Sequence[str] = (),
        unfamiliar: bool = False,
    ) -> "Extraction":
        adapter = adapter_for(detector)
        adapter.check_eval_mode()
        info = describe(adapter, class_names)
        own_kind = adapter.dataset(data, split or next(iter(preferred_splits), None))
        dataset = own_kind or open_dataset(data, split, preferred_splits)
        matcher = Matcher(info.class_names, dataset.class_names)
        if dataset.labelled and not (matcher.shares_a_class or unfamiliar):
            raise OODError(
                f"None of the data's classes ({listing(dataset.class_names)}) is among the detector's "
                f"({listing(info.class_names)}). Classes are matched by name: correct `class_names`, or rename the "
                "data's classes with `dataset.renamed({...})` (--rename OLD=NEW). To extract data of unknowns alone, "
                "pass --unfamiliar."
            )
        if strange := [name for name in views or () if name not in (*VIEWS, *adapter.views)]:
            raise OODError(f"There is no view {listing(strange)}. Choose from {listing(VIEWS)}.")
        wanted = {LOGITS, *from_source(Source.BOX), *(views or adapter.views)}
        names = [name for name in adapter.all_views if name in wanted]
        embed = Encoder(encoder or load_recipe("encoder").encoder) if needs_encoder(names) else None
        paths = tqdm([sample.image_path for sample in dataset], "Checking images", delay=2, leave=False, disable=None)
        image_ids = list(_ahead(checked_image_id, paths))
        digest = xxhash.xxh3_128(repr((image_ids, dataset.labelled)).encode())
        for sample in dataset:
            digest.update(repr(sample.class_names).encode() + sample.boxes.tobytes() + sample.ignored.tobytes())
        shard_count = -(-len(dataset) // IMAGES_PER_SHARD)
        spec = embed.spec if embed else None
        manifest = Manifest(info, matcher.truth_names, names, spec, MIN_CONFIDENCE, digest.hexdigest(), shard_count)
        return cls(adapter, dataset, image_ids, matcher, embed, manifest)

    def run(self, folder: StrPath, batch_size: int = 1, shared: bool = True) -> RecordStore:
        """Write the missing shards. Under `torchrun`, processes that share the folder divide them among themselves."""
        if batch_size < 1:
            raise OODError(f"The batch size must be at least 1, not {batch_size}.")
        rank, world_size = _place_in_world() if shared else (0, 1)
        store = RecordStore.create_or_resume(folder, self.manifest)
        todo = [i for i in range(rank, self.manifest.shard_count, world_size) if not store.shard_path(i).exists()]
        spans = {index: slice(index * IMAGES_PER_SHARD, (index + 1) * IMAGES_PER_SHARD) for index in todo}
        total = sum(len(self.dataset[span]) for span in spans.values())
        with tqdm(total=total, desc="Detecting", unit="image", disable=True if rank else None) as progress:
            for index, span in spans.items():
                samples = self.dataset[span].samples
                arrays = self._shard(samples, batch_size, progress) | {"image_ids": np.array(self.image_ids[span])}
                store.write_shard(index, arrays, [str(sample.image_path) for sample in samples])
                if index == _EARLY_CHECK and world_size == 1:  # so that a wrong order does not cost the whole run
                    self._check_class_order(store, range(index + 1))
        if world_size > 1:
            distributed.barrier()
        self._check_class_order(store)
        return store

    def _check_class_order(self, store: RecordStore, shards: range | None = None) -> None:
        labels, truth, outcome = store.columns("labels", "truth", "outcome", shards=shards)
        check_class_order(labels, truth, outcome, self.manifest.truth_names)

    @torch.no_grad()
    def _shard(self, samples: list[Sample], batch_size: int, progress: "tqdm[Any]") -> dict[str, np.ndarray]:
        columns = defaultdict(list)
        batches = [range(len(samples))[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        pictures = _ahead(lambda batch: [read_image(samples[index].image_path) for index in batch], batches)
        for batch, images in zip(batches, pictures, strict=True):
            found = self.adapter.checked(self.adapter.detect(images, self.manifest.views, MIN_CONFIDENCE))
            found = [each[each.scores >= MIN_CONFIDENCE] for each in found]
            for name, view in views_of(found, self.manifest.views, self.encoder).items():
                columns[f"views.{name}"].append(view.cpu().numpy())
            for index, each in zip(batch, found, strict=True):
                boxes, labels = each.boxes.float().cpu().numpy(), each.labels.int().cpu().numpy()
                boxes = boxes.clip(0, np.array(images[index - batch[0]].size * 2, dtype=np.float32))
                outcome, truth = self.matcher(boxes, labels, samples[index])
                if not self.dataset.labelled:
                    outcome[:] = Outcome.UNLABELLED
                columns["boxes"].append(boxes)
                columns["scores"].append(each.scores.float().cpu().numpy())
                columns["labels"].append(labels)
                columns["outcome"].append(outcome.astype(np.int8))
                columns["truth"].append(truth.astype(np.int32))
                columns["image"].append(np.full(len(each), index, dtype=np.int32))
            progress.update(len(batch))
        return {name: np.concatenate(parts) for name, parts in columns.items()}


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
