"""The boxes to fit or calibrate on, from records or from a detector and its data."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from detector_ood.api.extract import Extraction
from detector_ood.core.boxes import Boxes, even_sample
from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB
from detector_ood.core.provenance import Provenance
from detector_ood.core.recipe import EncoderSpec
from detector_ood.records.matching import Outcome, check_class_order, familiar_rows
from detector_ood.records.records import Records
from detector_ood.records.store import RecordStore, is_store
from detector_ood.score.info import HeadInfo

log = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "trainval")
_MAX_BOXES, _MAX_VIEW_BYTES = 500_000, 512 * MIB


def are_records(source: Any) -> bool:
    return isinstance(source, Records) or is_store(source)


@contextmanager
def records_of(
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
    if are_records(detector):
        if data is not None or split is not None:
            raise OODError("Records already hold their data and split. For other images, extract records of those.")
        yield detector if isinstance(detector, Records) else RecordStore.open(detector)
    elif data is None:
        raise OODError("Give a detector together with its data, or a folder of records that `extract` wrote.")
    else:
        extraction = Extraction.plan(detector, data, split, class_names, views, encoder, preferred, unfamiliar)
        with tempfile.TemporaryDirectory() as scratch:
            yield extraction.run(scratch, batch_size, shared=False)


def familiar_records(source: Records | RecordStore, views: Collection[str], seed: int) -> Records:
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
    return source.only(views)[keep] if isinstance(source, Records) else Records.read(source, views, keep)


def site_boxes(info: HeadInfo, fitted: Provenance, source: Any, data: Any, split: str | None) -> Boxes:
    """Familiar boxes to calibrate a head on, from images that it was not fitted on."""
    names, views = info.class_names if info.detector else None, list(info.view_sizes)
    with records_of(source, data, split, names, views, fitted.encoder, preferred=("val",)) as found:
        records = familiar_records(found, views, seed=0)
    site = records.provenance("the site")
    fitted.check_alike(site)
    fitted.check_apart(site, "would raise its false alarms")
    return records.as_boxes()
