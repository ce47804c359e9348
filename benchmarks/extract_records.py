"""Make the records that the accuracy benchmarks read: `python -m benchmarks.extract_records [NAME[:PART] ...]`."""

import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.places import AQUARIUM, RUNS, SHARED
from benchmarks.suite import BENCHMARKS, PAIRS
from detector_ood import load_dataset
from detector_ood.api.extract import wanted_for
from detector_ood.api.extraction import MAY_BE_FAMILIAR, Extraction
from detector_ood.data import Dataset, Sample, read_image
from detector_ood.data.images import image_id
from detector_ood.records.matching import Outcome

HARMED_PHOTOS = 100
CLIPS, FRAMES = 40, 8


def _jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=15)
    return Image.open(file)


HARMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "grey": lambda image: image.convert("L"),
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.35),
    "jpeg": _jpeg,
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.4),
    "noise": lambda image: Image.fromarray(  # unlike the others, a kind that no fit has seen
        np.random.default_rng(0).normal(np.asarray(image), 12).clip(0, 255).astype(np.uint8)
    ),
}


def _saved(sample: Sample, image: Image.Image, path: Path) -> Sample:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, compress_level=1)
    return replace(sample, image_path=path)


def harmed(data: Dataset, harm: str, folder: Path) -> Dataset:
    """Some photos of the reported half that hold only known objects, as far as there are such."""
    samples = [each for each in data if image_id(each.image_path) % 2 or len(data) <= HARMED_PHOTOS]
    samples = [each for each in samples if not {"rhino", "buffalo"} & set(each.class_names)][:HARMED_PHOTOS]
    images = (HARMS[harm](read_image(each.image_path)) for each in samples)
    saved = [_saved(*pair, folder / f"{index}.png") for index, pair in enumerate(zip(samples, images, strict=True))]
    return replace(data, samples=saved)


def video(data: Dataset, folder: Path) -> Dataset:
    """Slow pans over a few photos, as the frames of so many clips."""

    def frames(clip: int, sample: Sample) -> Iterator[Sample]:
        image = read_image(sample.image_path)
        for frame in range(FRAMES):
            left, width = 2 * frame, image.width - 2 * FRAMES
            boxes = (sample.boxes - [left, 0, left, 0]).clip(0, [width, image.height] * 2).astype(np.float32)
            picture = image.crop((left, 0, left + width, image.height))
            yield _saved(replace(sample, boxes=boxes), picture, folder / f"{clip}-{frame}.png")

    clips = data.samples[:: len(data) // CLIPS][:CLIPS]
    return replace(data, samples=[frame for clip in enumerate(clips) for frame in frames(*clip)])


def parts(name: str) -> dict[str, Callable[[], Dataset]]:
    data, pictures = BENCHMARKS[name].data, RUNS / name / "pictures"
    familiar = partial(load_dataset, AQUARIUM, "val") if name == "aquarium" else partial(data, "test")
    found = {split: partial(data, split) for split in ("train", "test")}
    found |= {f"encoder-{split}": partial(data, split) for split in ("train", "test") if name in PAIRS}
    found |= {harm: lambda harm=harm: harmed(familiar(), harm, pictures / harm) for harm in HARMS}
    found["video"] = lambda: video(data("train"), pictures / "video")
    if name == "aquarium":
        found["val"] = familiar
    if name in PAIRS:
        found["coco"] = partial(load_dataset, SHARED / "data/coco/instances_120.json")
    return found


def make(name: str, part: str) -> None:
    detector, class_names = BENCHMARKS[name].detector()
    recipe = "words" if name in PAIRS and part in ("train", "test", "coco") else None
    recipe = "encoder" if part.startswith("encoder") else recipe
    is_for_fitting = part.endswith(("train", "video"))
    wanted = wanted_for(detector, None, None, recipe, None if is_for_fitting else 0, unfamiliar=False)
    # Most of DETR's boxes lie on nothing, and no figure here needs a second network's view of those.
    cropped = MAY_BE_FAMILIAR if is_for_fitting else (Outcome.CORRECT, Outcome.UNKNOWN)
    plan = Extraction.plan(
        detector, parts(name)[part](), None, replace(wanted, class_names=class_names, cropped=cropped)
    )
    print(name, part, plan.run(RUNS / name / part).summary(), flush=True)


def main(jobs: list[str]) -> None:
    for job in jobs or BENCHMARKS:
        name, _, chosen = job.partition(":")
        for part in chosen.split(",") if chosen else parts(name):
            make(name, part)


if __name__ == "__main__":
    main(sys.argv[1:])
