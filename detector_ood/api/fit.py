"""`fit_ood`: from a detector and its data, or from their records, to a head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from detector_ood.api.head import OODHead
from detector_ood.api.sources import are_records, familiar_records, records_of
from detector_ood.core.files import StrPath
from detector_ood.core.provenance import Provenance
from detector_ood.core.recipe import Recipe, load_recipe
from detector_ood.core.views import needs_encoder
from detector_ood.fitting.fit import check_terms, fit_checkpoint
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records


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
    check_terms(recipe)
    source = partial(
        records_of, class_names=class_names, views=recipe.views, encoder=recipe.encoder, batch_size=batch_size
    )
    if unknowns is not None:  # first, so that a slip in them does not cost the long extraction
        strange = (
            source(unknowns) if are_records(unknowns) else source(detector, unknowns, preferred=(), unfamiliar=True)
        )
        with strange as found:
            unknowns = found if isinstance(found, Records) else Records.read(found, recipe.views)
    with source(detector, data, split) as found:
        records = familiar_records(found, recipe.views, seed)
    provenance, examples = records.provenance("the records"), None
    if needs_encoder(recipe.views) and records.encoder:
        if recipe.encoder != load_recipe("encoder").encoder:  # the stock recipe takes whichever the records have
            asked = replace(recipe.encoder, revision=records.encoder.revision)
            Provenance("the recipe", encoder=asked).check_alike(provenance)
        recipe = replace(recipe, encoder=records.encoder)
    if unknowns is not None:
        provenance.check_alike(unknowns.provenance("the examples of unknowns"))
        examples = unknowns[np.isin(unknowns.outcome, (Outcome.UNKNOWN, Outcome.UNLABELLED))].as_boxes()
    names = records.detector.class_names
    return OODHead(fit_checkpoint(records.as_boxes(), recipe, seed, names, examples, records.detector))
