"""The boxes to fit or calibrate on, from records or from a detector and its data."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from detector_ood.api.extraction import MAY_BE_FAMILIAR, Extraction, Wanted
from detector_ood.core.boxes import Boxes, even_sample
from detector_ood.core.copies import copy_groups, with_copies_grouped
from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB
from detector_ood.core.inputs import checked_boxes, only_finite
from detector_ood.core.provenance import Provenance
from detector_ood.records.matching import NOTHING, Outcome, check_class_order
from detector_ood.records.records import Records
from detector_ood.records.selection import fitting_rows, stand_in_rows
from detector_ood.records.store import RecordStore, Store, is_store
from detector_ood.score.info import HeadInfo

log = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "trainval")
_MAX_BOXES, _MAX_VIEW_BYTES = 500_000, 512 * MIB


def are_records(source: Any) -> bool:
    return isinstance(source, Records) or is_store(source)


def records_of(
    detector: Any, data: Any, split: str | None, wanted: Wanted, preferred: Sequence[str] = (), batch_size: int = 1
) -> Records | Store:
    if are_records(detector):
        if data is not None or split is not None:
            raise OODError("Records already hold their data and split. For other images, extract records of those.")
        return detector if isinstance(detector, Records) else RecordStore.open(detector)
    if data is None:
        raise OODError("Give a detector together with its data, or a folder of records that `extract` wrote.")
    return Extraction.plan(detector, data, split, wanted, preferred).run(None, batch_size)


def chosen_records(source: Records | Store, views: Collection[str], seed: int) -> tuple[Records, Records]:
    """The familiar boxes and the stand-ins. From disk, only they are read, up to a fixed share of memory."""
    names = ("labels", "truth", "outcome", "scores", "boxes", "image")
    if isinstance(source, Records):
        labels, truth, outcome, scores, boxes, image = (getattr(source, name) for name in names)
        widths, truth_names = {name: view.shape[1] for name, view in source.views.items()}, source.truth_names
    else:
        labels, truth, outcome, scores, boxes, image = source.columns(*names)
        widths, truth_names = source.view_widths(), source.manifest.truth_names
    check_class_order(labels, truth, outcome, truth_names)
    familiar = fitting_rows(outcome, scores, seed)
    if (outcome == Outcome.UNLABELLED).any():
        log.warning("The images have no labels, so %s of the detector's boxes count as familiar", f"{familiar.sum():,}")
    keep = stand_in_rows(boxes, image, outcome, familiar, seed)
    budget = min(_MAX_BOXES, _MAX_VIEW_BYTES // (4 * sum(widths.get(name, 1) for name in views)))
    if familiar.sum() > budget:
        log.warning("Using %s of %s boxes; the commonest classes are thinned", f"{budget:,}", f"{familiar.sum():,}")
        familiar[familiar] = even_sample(labels[familiar], budget, seed)
    keep |= familiar
    records = source.only(views)[keep] if isinstance(source, Records) else Records.read(source, views, keep)
    return records[familiar[keep]], records[~familiar[keep]]


def boxes_of(records: Records) -> Boxes:
    boxes = checked_boxes(records.views, records.labels, records.image_ids[records.image])
    return replace(boxes, checked=not (records.outcome == Outcome.UNLABELLED).any())


def fitting_boxes(familiar: Records, stand_ins: Records) -> tuple[Boxes, Boxes]:
    """The familiar boxes with their twins, and the stand-ins, each with the group of copies that its image is in."""
    if familiar.scenes is None:
        return with_copies_grouped(boxes_of(familiar), boxes_of(stand_ins))
    photos, (used, counts) = -1 - np.arange(len(familiar.image_ids)), np.unique(familiar.image, return_counts=True)
    if len(used):
        photos[used] = copy_groups(torch.from_numpy(familiar.scenes[used]), torch.from_numpy(counts))

    def grouped(records: Records, twins: torch.Tensor | None = None, pairs: torch.Tensor | None = None) -> Boxes:
        ids, groups = (torch.from_numpy(each[records.image]) for each in (records.image_ids, photos))
        labels, checked = torch.from_numpy(records.labels).long(), not (records.outcome == Outcome.UNLABELLED).any()
        return only_finite(Boxes(records.views, labels, ids, groups, twins, checked, pairs))

    if familiar.twin is None or not familiar.twin_views.keys() >= familiar.views.keys():
        return grouped(familiar), grouped(stand_ins)
    rows = np.concatenate([np.arange(len(familiar)), np.flatnonzero(familiar.twin != NOTHING)])
    twins = familiar.twin[rows[len(familiar) :]]
    views = {name: torch.cat([view, familiar.twin_views[name][twins]]) for name, view in familiar.views.items()}
    both = replace(replace(familiar, views={})[rows], views=views)
    return grouped(both, torch.arange(len(rows)) >= len(familiar), torch.from_numpy(rows)), grouped(stand_ins)


def site_boxes(info: HeadInfo, fitted: Provenance, source: Any, data: Any, split: str | None) -> tuple[Boxes, Records]:
    """Familiar boxes to calibrate a head on, from images that it was not fitted on."""
    names, views = info.class_names if info.detector else None, list(info.view_sizes)
    wanted = Wanted(names, views, fitted.encoder, info.min_confidence, altered_images=0, cropped=MAY_BE_FAMILIAR)
    records, _ = chosen_records(records_of(source, data, split, wanted, preferred=("val",)), views, seed=0)
    site = records.provenance("the site")
    fitted.check_alike(site, any_preparation=True)
    fitted.check_apart(site, "would raise its false alarms")
    return boxes_of(records[records.scores >= info.min_confidence]), records
