"""A second network's view of flagged boxes, for `discover`."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from PIL.Image import Image
from tqdm import tqdm

from detector_ood.api.head import OODHead
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.hub import is_cached
from detector_ood.capture.vocabulary import vocabulary_for
from detector_ood.core.errors import OODError
from detector_ood.core.recipe import EncoderSpec, load_recipe
from detector_ood.core.views import Source, from_source
from detector_ood.discovery.groups import Looks
from detector_ood.records.records import Records

log = logging.getLogger(__name__)
CHOICES = ("auto", "words", "encoder", "none")


def looks_of(
    records: Records, rows: np.ndarray, head: OODHead, picture: Callable[[int], Image], choice: str
) -> Looks | None:
    if choice == "none" or (spec := _spec(records, head, choice)) is None:
        return None
    try:
        stored = from_source(Source.PICTURE, records.views) if records.encoder == spec else []
        vectors = records.views[stored[0]][rows] if stored else None
        if vectors is None or not vectors.any(1).all():
            vectors = _embedded(records, rows, spec, picture)
        if not spec.reads_text:
            return Looks(vectors)
        vocabulary = vocabulary_for(
            spec, [name for name in records.detector.class_names if name != "N/A"] + head.info.taught_names
        )
    except OODError as error:
        if choice != "auto":
            raise
        log.warning("Grouping by the detector's own features. %s", error)
        return None
    return Looks(vectors, (vectors @ vocabulary.vectors.T * vocabulary.sharpness / 2).softmax(1), vocabulary.names)


def _spec(records: Records, head: OODHead, choice: str) -> EncoderSpec | None:
    """Unasked, nothing is downloaded."""
    if choice != "auto":
        return load_recipe(choice).encoder
    usual = (load_recipe(name).encoder for name in ("words", "encoder") if find_spec("transformers"))
    own = records.provenance("the records").encoder or head.provenance.encoder
    return own or next((spec for spec in usual if is_cached(spec.name, spec.revision)), None)


def _embedded(records: Records, rows: np.ndarray, spec: EncoderSpec, picture: Callable[[int], Image]) -> torch.Tensor:
    images = np.unique(records.image[rows])
    picture(images[0])  # before the model is loaded, in case they have moved
    encoder = Encoder(spec)
    vectors, device = torch.zeros(len(rows), encoder.width), "cuda" if torch.cuda.is_available() else "cpu"
    for batch in tqdm(
        np.array_split(images, len(images) // 8 + 1), "Looking at the flagged boxes", leave=False, disable=None
    ):
        places = [np.flatnonzero(records.image[rows] == image) for image in batch]
        pixels = (torch.tensor(np.asarray(picture(image))).permute(2, 0, 1) / 255 for image in batch)
        scenes = [
            (each, torch.tensor(records.boxes[rows[own]], device=device))
            for each, own in zip(pixels, places, strict=True)
        ]
        vectors[np.concatenate(places)] = encoder(scenes).cpu()
    return vectors
