"""`extract`: from a detector and a data set to records."""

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
    """Detect on every image of `data` (whatever `fit_ood` takes), and match the boxes with its labels.

    Args:
        out: The records are also kept in this folder, and a run that was cut short goes on where it stopped.
        views: Defaults to all of the detector's own.
        recipe: Its views are added, such as the second network's of `words` or `encoder`.
        unfamiliar: Allows data that has none of the detector's classes, which is otherwise taken for a slip.
        altered_images: How many images are run a second time, blurred, darkened or the like, for a fit to learn from.
            Defaults to 300 for labelled data and the split "train"; to none for other photos and the split "test".
    """
    wanted = wanted_for(detector, split, views, recipe, altered_images, unfamiliar)
    wanted = replace(wanted, class_names=class_names, encoder=encoder or wanted.encoder, min_confidence=min_confidence)
    extraction = Extraction.plan(detector, data, split, wanted)
    return Records.read(extraction.run(out, batch_size))


def wanted_for(
    detector: Any,
    split: str | None,
    views: Collection[str] | None,
    recipe: StrPath | Recipe | None,
    altered_images: int | None,
    unfamiliar: bool,
) -> Wanted:
    """With the defaults that `extract` describes."""
    if altered_images is None and (unfamiliar or split in ("train", "test")):
        altered_images = ALTERED_IMAGES if split == "train" else 0
    wanted = Wanted(views=views, altered_images=altered_images, unfamiliar=unfamiliar)
    if recipe is None:
        return wanted
    recipe = load_recipe(recipe)
    return replace(wanted, views=[*(views or adapter_for(detector).views), *recipe.views], encoder=recipe.encoder)
