"""`fit_ood`: from a detector and its data, or from their records, to a head."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from detector_ood.errors import OODError, listing
from detector_ood.files import MIB, StrPath
from detector_ood.fitting.boxes import Boxes, even_sample
from detector_ood.fitting.head import fit_head
from detector_ood.head.head import OODHead
from detector_ood.head.inputs import checked_boxes
from detector_ood.recipe import EncoderSpec, Recipe, load_recipe
from detector_ood.records.extract import Extraction
from detector_ood.records.matching import Outcome, check_class_order
from detector_ood.records.records import Records
from detector_ood.records.store import RecordStore, is_store

log = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "trainval")
CONFIDENT = 0.5
_MAX_BOXES, _MAX_VIEW_BYTES = 500_000, 512 * MIB


def fit_ood(
    detector: Any,
    data: Any = None,
    split: str | None = None,
    class_names: Sequence[str] | None = None,
    recipe: StrPath | Recipe = "default",
    *,
    unknowns: Any = None,
    seed: int = 0,
    batch_size: int = 1,
) -> OODHead:
    """Fit a head on the detector's correct boxes, or on its confident ones if the images have no labels.

    Args:
        detector: In evaluation mode. Or its `Records`, or their folder, with `data` left out.
        data: A path that `load_dataset` reads, or a `Dataset`.
        split: Defaults to "train" if the data has that split.
        class_names: `class_names[i]` names label `i`. Needed only where the detector carries no names.
        unknowns: A few images, or records, of things that should be flagged. They set the weights of the views.
    """
    recipe = load_recipe(recipe)
    source = partial(
        _source, class_names=class_names, views=recipe.views, encoder=recipe.encoder, batch_size=batch_size
    )
    if unknowns is not None:  # first, so that a slip in them does not cost the long extraction
        strange = (
            source(unknowns) if _are_records(unknowns) else source(detector, unknowns, preferred=(), unfamiliar=True)
        )
        with strange as found:
            unknowns = found if isinstance(found, Records) else found.load(recipe.views)
    with source(detector, data, split) as found:
        records = _familiar(found, recipe.views, seed)
    if "encoder" in recipe.views and records.encoder:
        wanted, made = recipe.encoder, records.encoder
        if (wanted.name, wanted.crop_size) != (made.name, made.crop_size) and wanted != load_recipe("encoder").encoder:
            raise OODError(f"The recipe asks for {wanted}, but the records were made with {made}. Extract them anew.")
        recipe = replace(recipe, encoder=made)
    examples = None if unknowns is None else _unknown_boxes(unknowns, records)
    return fit_head(_boxes(records), recipe, seed, records.detector.class_names, examples, records.detector)


def calibration_boxes(head: OODHead, source: Any, data: Any, split: str | None) -> Boxes:
    names, views = head.info.class_names if head.info.detector else None, list(head.info.view_sizes)
    with _source(source, data, split, names, views, head.info.recipe.encoder, preferred=("val",)) as found:
        records = records_for(head, _familiar(found, views, seed=0))
    if shared := int(np.isin(records.image_ids, head.fit_images.numpy()).sum()):
        raise OODError(
            f"The flow was fitted on {shared:,} of these images, which would raise its false alarms. Use new ones."
        )
    return _boxes(records)


def records_for(head: OODHead, records: Records) -> Records:
    """`records`, once it is sure that `head` can score them."""
    head.check_detector(records.detector.fingerprint)
    if missing := [name for name in head.info.view_sizes if name not in records.views]:
        raise OODError(
            f"The flow reads the view {listing(missing)}, which the records lack. Extract them anew with it."
        )
    if "encoder" in head.info.view_sizes and records.encoder != head.info.recipe.encoder:
        raise OODError(
            f"The flow was fitted with {head.info.recipe.encoder}, but the records were made with {records.encoder}."
        )
    return records


def familiar_rows(outcome: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The correct boxes. Without labels, the confident ones; for a timid detector, its more confident half."""
    unlabelled = outcome == Outcome.UNLABELLED
    threshold = min(CONFIDENT, np.median(scores[unlabelled])) if unlabelled.any() else 1
    return (outcome == Outcome.CORRECT) | (unlabelled & (scores >= threshold))


def _are_records(source: Any) -> bool:
    return isinstance(source, Records) or is_store(source)


@contextmanager
def _source(
    detector: Any,
    data: Any = None,
    split: str | None = None,
    class_names: Sequence[str] | None = None,
    views: Collection[str] = (),
    encoder: EncoderSpec | None = None,
    batch_size: int = 1,
    preferred: Sequence[str] = TRAIN_SPLITS,
    unfamiliar: bool = False,
) -> Iterator[Records | RecordStore]:
    if _are_records(detector):
        if data is not None or split is not None:
            raise OODError("Records already hold their data and split. For other images, extract records of those.")
        yield detector if isinstance(detector, Records) else RecordStore.open(detector)
    elif data is None:
        raise OODError("Give a detector together with its data, or a folder of records that `extract` wrote.")
    else:
        extraction = Extraction.plan(detector, data, split, class_names, views, encoder, preferred, unfamiliar)
        with tempfile.TemporaryDirectory() as scratch:
            yield extraction.run(scratch, batch_size, shared=False)


def _familiar(source: Records | RecordStore, views: Collection[str], seed: int) -> Records:
    """The boxes to fit on. From disk, only they are read, and only as many as fit a fixed share of memory."""
    names = ("labels", "truth", "outcome", "scores")
    if isinstance(source, Records):
        labels, truth, outcome, scores = (getattr(source, name) for name in names)
        widths, truth_names = {name: view.shape[1] for name, view in source.views.items()}, source.truth_names
    else:
        labels, truth, outcome, scores = source.columns(*names)
        widths, truth_names = source.view_widths(), source.manifest.truth_names
    check_class_order(labels, truth, outcome, truth_names)
    keep = familiar_rows(outcome, scores)
    if (outcome == Outcome.UNLABELLED).any():
        log.warning(
            "The images have no labels, so the detector's %s confident boxes count as familiar", f"{keep.sum():,}"
        )
    budget = min(_MAX_BOXES, _MAX_VIEW_BYTES // (4 * sum(widths.get(name, 1) for name in views)))
    if keep.sum() > budget:
        log.warning("Using %s of %s boxes; the commonest classes are thinned", f"{budget:,}", f"{keep.sum():,}")
        keep[keep] = even_sample(labels[keep], budget, seed)
    return source.only(views)[keep] if isinstance(source, Records) else source.load(views, keep)


def _boxes(records: Records) -> Boxes:
    # Roboflow calls each augmented copy of a photo `NAME.rf.HASH.jpg`. Held out apart, they would vouch for each other.
    first: dict[str, int] = {}
    photos = [
        first.setdefault(path.partition(".rf.")[0], id_)
        for path, id_ in zip(records.image_paths, records.image_ids, strict=True)
    ]
    by_box = torch.from_numpy(np.array(photos)[records.image])
    return checked_boxes(records.views, records.labels, records.image_ids[records.image], by_box)


def _unknown_boxes(examples: Records, familiar: Records) -> Boxes:
    if reason := familiar.detector.difference(examples.detector.fingerprint):
        raise OODError(f"The examples of unknowns come from another detector: {reason}.")
    return _boxes(examples[np.isin(examples.outcome, (Outcome.UNKNOWN, Outcome.UNLABELLED))])
