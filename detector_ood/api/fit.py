"""`fit_ood`: from a detector and its data, or from their records, to a head."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from detector_ood.api.extraction import MAY_BE_FAMILIAR, Wanted
from detector_ood.api.head import OODHead
from detector_ood.api.sources import TRAIN_SPLITS, are_records, chosen_records, fitting_boxes, records_of
from detector_ood.capture.vocabulary import vocabulary_for
from detector_ood.core.conditions import usual_conditions
from detector_ood.core.defaults import MIN_CONFIDENCE
from detector_ood.core.errors import OODError
from detector_ood.core.files import StrPath
from detector_ood.core.provenance import Provenance
from detector_ood.core.recipe import Recipe, load_recipe
from detector_ood.core.views import needs_encoder
from detector_ood.fitting.choice import check_terms
from detector_ood.fitting.fit import Material, fit_checkpoint
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records
from detector_ood.records.selection import familiar_rows

log = logging.getLogger(__name__)
_EXAMPLES = (Outcome.UNKNOWN, Outcome.UNLABELLED)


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
    min_confidence: float = MIN_CONFIDENCE,
) -> OODHead:
    """Fit a head on the detector's correct boxes, or on its confident ones if the images have no labels.

    Args:
        detector: In evaluation mode. Or its `Records`, or their folder, with `data` left out.
        data: A path that `load_dataset` reads, a `Dataset`, or images in memory, with or without torchvision's targets.
        split: Defaults to "train" if the data has that split.
        class_names: `class_names[i]` names label `i`. Needed only where the detector carries no names.
        unknowns: A few images, or records, of things that should be flagged. The head is taught their boxes.
        min_confidence: Weaker boxes are not fitted on, and will not be judged. Records have their own.
    """
    recipe = load_recipe(recipe)
    check_terms(recipe)
    wanted = Wanted(class_names, recipe.views, recipe.encoder, min_confidence, cropped=MAY_BE_FAMILIAR)
    if unknowns is not None:  # first, so that a slip in them does not cost the long extraction
        source, images = (unknowns, None) if are_records(unknowns) else (detector, unknowns)
        strange = replace(wanted, altered_images=0, unfamiliar=True, cropped=_EXAMPLES)
        found = records_of(source, images, None, strange, batch_size=batch_size)
        unknowns = found if isinstance(found, Records) else Records.read(found, recipe.views)
    found = records_of(detector, data, split, wanted, TRAIN_SPLITS, batch_size)
    records, others = chosen_records(found, recipe.views, seed)
    if recipe.has_terms and not len(next(iter(records.twin_views.values()), ())):
        log.warning(
            "There are no altered copies, so blur or grey will raise false alarms. Extract with --altered-images 300."
        )
    recipe, names = _with_encoder_of(records, recipe), records.detector.class_names
    if unknowns is not None:
        records.provenance("the records").check_alike(unknowns.provenance("the examples of unknowns"))
        labelled = unknowns.outcome == Outcome.UNKNOWN
        unknowns = unknowns[
            labelled | (familiar_rows(unknowns.outcome, unknowns.scores) & (unknowns.outcome != Outcome.CORRECT))
        ]
        if not len(unknowns):
            raise OODError("The examples of unknowns cannot be used: the detector found no box on them.")
    reads_text = needs_encoder(records.views) and recipe.encoder.reads_text
    vocabulary = vocabulary_for(recipe.encoder, names) if reads_text else None
    boxes, stand_ins = fitting_boxes(records, others)
    material = Material(boxes, names, stand_ins, records.detector, vocabulary, records.min_confidence)
    head = OODHead(fit_checkpoint(material, recipe, seed))
    head.info = structs.replace(head.info, conditions=usual_conditions(records.conditions))
    return head if unknowns is None else head.teach(unknowns)


def _with_encoder_of(records: Records, recipe: Recipe) -> Recipe:
    if not (needs_encoder(recipe.views) and records.encoder):
        return recipe
    if recipe.encoder != load_recipe("encoder").encoder:  # that recipe takes whichever the records have
        asked = structs.replace(recipe.encoder, revision=records.encoder.revision)
        Provenance("the recipe", encoder=asked).check_alike(records.provenance("the records"))
    return structs.replace(recipe, encoder=records.encoder)
