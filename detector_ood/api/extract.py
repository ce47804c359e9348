"""`extract`: from a detector and a data set to records."""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from detector_ood.api.extraction import Extraction, Wanted
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.defaults import ALTERED_IMAGES, MIN_CONFIDENCE
from detector_ood.core.files import StrPath
from detector_ood.core.recipe import EncoderSpec, Recipe, load_recipe
from detector_ood.records.records import Records


def extract(
    detector: Any,
    data: Any,
    out: StrPath | None = None,
    *,
    split: str | None = None,
    class_names: Sequence[str] | None = None,
    views: Collection[str] | None = None,
    recipe: StrPath | Recipe | None = None,
    encoder: EncoderSpec | None = None,
    batch_size: int = 1,
    unfamiliar: bool = False,
    min_confidence: float = MIN_CONFIDENCE,
    altered_images: int | None = None,
) -> Records:
    """Detect on every image of `data` (a path or a `Dataset`), and match the boxes with its labels.

    Args:
        out: The records are also kept in this folder, and a run that was cut short goes on where it stopped.
        views: Defaults to all of the detector's own.
        recipe: Its views are added, such as the second network's of `words` or `encoder`.
        unfamiliar: Allows data that has none of the detector's classes, which is otherwise taken for a slip.
        altered_images: How many images are run a second time, blurred, darkened or the like, for a fit to learn from.
            Defaults to 300, and to none for the split "test" and for unfamiliar data.
    """
    wanted = wanted_for(detector, split, views, recipe, altered_images, unfamiliar)
    wanted = replace(wanted, class_names=class_names, encoder=encoder or wanted.encoder, min_confidence=min_confidence)
    extraction = Extraction.plan(detector, data, split, wanted)
    with tempfile.TemporaryDirectory() as scratch:
        return Records.read(extraction.run(out or scratch, batch_size, shared=out is not None))


def wanted_for(
    detector: Any,
    split: str | None,
    views: Collection[str] | None,
    recipe: StrPath | Recipe | None,
    altered_images: int | None,
    unfamiliar: bool,
) -> Wanted:
    """With the defaults that `extract` describes."""
    if altered_images is None:
        altered_images = 0 if unfamiliar or split == "test" else ALTERED_IMAGES
    wanted = Wanted(views=views, altered_images=altered_images, unfamiliar=unfamiliar)
    if recipe is None:
        return wanted
    recipe = load_recipe(recipe)
    return replace(wanted, views=[*(views or adapter_for(detector).views), *recipe.views], encoder=recipe.encoder)
