"""The tables and the picture of docs/video.md: `python -m benchmarks.video FOLDER [TABLE ...]`.

FOLDER holds `DAVIS`, `CamVid` and `coco/instances_2693.json` with its images. Clips are halved by their place in
order. Designs were chosen on the even ones (HALF=design), and this reports the odd ones.
"""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from PIL import Image, ImageFilter

from benchmarks.accuracy import Rows, percent, print_table
from benchmarks.places import ROOT, RUNS
from benchmarks.suite import COCO_DETECTORS, shared_data
from detector_ood import OODHead, Tracks, fit_ood, load_dataset
from detector_ood.api.scorer import HeadScorer
from detector_ood.capture.adapter import adapter_for
from detector_ood.cli.video import Tracker
from detector_ood.core.conditions import conditions_of, usual_conditions
from detector_ood.core.files import write_whole
from detector_ood.data import Sample, read_image
from detector_ood.records.matching import overlaps
from detector_ood.reports.plots import as_png, panels
from detector_ood.stream.monitor import Monitor

UNKNOWN = {"camel", "rhino", "goat", "buffalo"}
PARITY = int(os.environ.get("HALF") != "design")
Shot = tuple[Image.Image, np.ndarray, list[str]]  # a frame, its labelled boxes and their classes


class Clip(NamedTuple):
    frames: list[tuple[list[int], np.ndarray]]  # what `Tracks.update` takes
    is_unknown: dict[int, bool]  # of the tracks that mostly lie on a labelled object
    samples: list[np.ndarray]  # what the monitor takes, for every frame


def davis(name: str, most: int) -> Iterator[Shot]:
    for file in sorted((FOLDER / "DAVIS/JPEGImages/480p" / name).iterdir())[:most]:
        mask = Image.open(FOLDER / "DAVIS/Annotations/480p" / name / f"{file.stem}.png").convert("L")
        yield read_image(file), np.array([mask.getbbox() or (0, 0, 0, 0)], float), [name]


def pan(sample: Sample, count: int) -> Iterator[Shot]:
    """A hand-held camera that wanders and zooms over a photo, with sensor noise, and never retraces its path."""
    image, random = sample.picture(), np.random.default_rng(0)
    for frame in range(count):
        zoom, x, y = (0.5 + 0.5 * np.sin(frame / period + period) for period in (23.0, 9.7, 13.1))
        size = np.array(image.size) * (0.92 - 0.1 * zoom)
        corner = (image.size - size) * [x, y]
        pixels = np.asarray(image.resize(image.size, box=(*corner, *(corner + size))))
        noisy = (pixels + random.integers(-3, 4, pixels.shape, np.int16)).clip(0, 255).astype(np.uint8)
        boxes = ((sample.boxes - np.tile(corner, 2)) * np.tile(image.size / size, 2)).clip(0, image.size * 2)
        yield Image.fromarray(noisy), boxes, sample.class_names


@cache
def scorer(kind: str, data: str) -> HeadScorer:
    adapter, path = adapter_for(COCO_DETECTORS[kind]()[0]), RUNS / f"video/{kind}-{data}.safetensors"
    if not path.exists():
        photos = (
            shared_data(data, "train") if data != "coco" else load_dataset(FOLDER / "coco/instances_2693.json")[:500]
        )
        fit_ood(adapter, photos).save(path)
    return HeadScorer(adapter, path, 0.05)


@torch.no_grad()
def filmed(key: str, judge: Callable[[], HeadScorer], shots: Iterable[Shot]) -> Clip:
    if (path := RUNS / f"video/{key}.pickle").exists():
        return Clip(*pickle.loads(path.read_bytes()))
    clip, tracker, on_objects = Clip([], {}, []), Tracker(0.3), {}
    for image, boxes, names in shots:
        [found] = judge().adapter.detect([image], judge().views, 0.2)
        found = found[found.scores >= 0.2]
        ids, p_values = tracker(found), judge()([found])[0].p_value.numpy()
        confident = p_values[found.scores.numpy() >= 0.5]
        clip.frames.append((ids, p_values))
        clip.samples.append(np.append(conditions_of(found), [len(confident), (confident <= 0.05).sum()]))
        for track, overlap in zip(ids, overlaps(found.boxes.numpy(), boxes), strict=True):
            on_objects.setdefault(track, []).append(names[overlap.argmax()] if overlap.max(initial=0) >= 0.5 else "")
    for track, names in on_objects.items():
        if track >= 0 and len(names) >= 5 and (name := max(set(names), key=names.count)):
            clip.is_unknown[track] = name in UNKNOWN
    write_whole(path, pickle.dumps(tuple(clip)))
    return clip


def wildlife(count: int, familiar_only: bool = False) -> list[Sample]:
    return [
        each for each in shared_data("wildlife", "test")[::3] if not (familiar_only and UNKNOWN & {*each.class_names})
    ][:: 2 if count < 60 else 1][:count]


@cache
def clips(name: str) -> list[Clip]:
    kind, source = name.lower().split(" ", 1)
    if source == "davis":
        names = sorted(each.name for each in (FOLDER / "DAVIS/JPEGImages/480p").iterdir())
        chosen = [each for index, each in enumerate(names) if index % 2 == PARITY or each in UNKNOWN]
        return [
            filmed(f"{kind}-{each}", lambda: scorer(kind, "coco"), davis(each, 60 if kind == "yolo" else 30))
            for each in chosen
        ]
    count, frames = {"yolo pans": (160, 24), "detr pans": (58, 24), "yolo long pans": (40, 240)}[name.lower()]
    photos = list(enumerate(wildlife(count, familiar_only=frames > 100)))[PARITY::2]
    return [
        filmed(f"{kind}-pan{frames}-{index}", lambda: scorer(kind, "wildlife"), pan(each, frames))
        for index, each in photos
    ]


class Track(NamedTuple):
    clip: int
    is_unknown: bool
    p_values: np.ndarray
    verdicts: np.ndarray


def head_for(name: str) -> OODHead:
    return OODHead.load(
        RUNS / f"video/{name.split()[0].lower()}-{'coco' if 'DAVIS' in name else 'wildlife'}.safetensors"
    )


@cache
def tracks(name: str) -> list[Track]:
    found = []
    for index, clip in enumerate(clips(name)):
        judge = Tracks(head_for(name))
        ids, p_values, verdicts = (
            np.concatenate(each)
            for each in zip(*((*frame, judge.update(*frame)) for frame in clip.frames), strict=True)
        )
        found += [
            Track(index, each, p_values[ids == track], verdicts[ids == track])
            for track, each in clip.is_unknown.items()
        ]
    return found


def steadiness() -> Rows:
    """At a rate of 0.05; 95 % intervals from resampling clips"""

    def kind(name: str, is_unknown: bool) -> list[Track]:
        return [each for each in tracks(name) if each.is_unknown == is_unknown]

    def share(chosen: list[Track], happened: Callable[[Track], bool]) -> str:
        if not chosen:
            return "-"
        clip = np.unique([each.clip for each in chosen], return_inverse=True)[1]
        hits, counts = np.bincount(clip, list(map(happened, chosen))), np.bincount(clip)
        draws = np.random.default_rng(0).integers(len(hits), size=(1000, len(hits)))
        low, high = np.quantile(hits[draws].sum(1) / counts[draws].sum(1), [0.025, 0.975])
        return f"{percent(hits.sum() / counts.sum())} ({percent(low)}-{percent(high)})"

    def changes(name: str) -> str:
        return " / ".join(
            str(sum(np.count_nonzero(np.diff(flags(each))) for each in tracks(name)))
            for flags in (lambda each: each.verdicts, lambda each: each.p_values <= 0.05)
        )

    def at_the_same_rate(name: str) -> str:
        """The per-frame flag may fire on as many familiar tracks as ours does, and on 5 % at least."""
        lowest = np.sort([each.p_values.min() for each in kind(name, False)])
        allowed = max(sum(each.verdicts.any() for each in kind(name, False)), int(0.05 * len(lowest)))
        return share(kind(name, True), lambda each: each.p_values.min() < lowest[allowed])

    def calibrated(name: str) -> str:
        """With its threshold set on the same familiar tracks as the per-frame flag's."""
        judge, familiar = Tracks(head_for(name)), kind(name, False)
        judge.false_alarm_rate = (
            max(sum(each.verdicts.any() for each in familiar), int(0.05 * len(familiar))) + 1.5
        ) / (len(familiar) + 1)
        judge.calibrate([([0], [p]) for p in each.p_values] for each in familiar)

        def is_caught(track: Track) -> bool:
            judge.reset()
            return any(judge.update([0], [p])[0] for p in track.p_values)

        return share(kind(name, True), is_caught)

    def soon(name: str) -> str:
        caught = [each.verdicts[:10].any() for each in kind(name, True) if each.verdicts.any()]
        return percent(np.mean(caught)) if caught else "-"

    yield "Familiar / unknown tracks", lambda name: f"{len(kind(name, False))} / {len(kind(name, True))}"
    yield "Changes of verdict: `Tracks` / the per-frame flag", changes
    yield "Familiar tracks ever flagged, %", lambda name: share(kind(name, False), lambda each: each.verdicts.any())
    yield "... by the per-frame flag", lambda name: share(kind(name, False), lambda each: (each.p_values <= 0.05).any())
    yield "Unknown tracks caught, %", lambda name: share(kind(name, True), lambda each: each.verdicts.any())
    yield "... by the per-frame flag, at the same rate per track", at_the_same_rate
    yield "... by `Tracks`, with its threshold set in the same way", calibrated
    yield "Of those caught, within 10 frames, %", soon


def watched(fitted: OODHead, samples: list[np.ndarray]) -> int | None:
    """The frame at which drift is first reported."""
    monitor = Monitor(fitted)
    for frame in range(0, len(samples), 2):
        monitor.add(samples[frame])
        if monitor.drifted:
            return frame
    return None


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "Strong blur": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
}


def drift() -> Rows:
    """Streams in which drift is reported, with YOLO"""
    small = adapter_for(COCO_DETECTORS["yolo"]()[0])

    def samples(images: Iterable[Image.Image], size: int = 640) -> list[np.ndarray]:
        small.detector.imgsz = size
        with torch.no_grad():
            found = [np.append(conditions_of(small.detect([each], (), 0.2)[0]), [0, 0]) for each in images]
        del small.detector.imgsz
        return [each for each in found for _ in range(4)]

    def streams(name: str) -> tuple[OODHead, list[list[Image.Image]]]:
        """Every fourth of 48 frames, each of which stands for four."""
        if name == "CamVid":
            day = sorted((FOLDER / "CamVid/train").glob("0016E5*"))
            fitted = OODHead.load(RUNS / "video/yolo-coco.safetensors")
            seen = np.array(
                samples(map(read_image, [*day[::3], *sorted((FOLDER / "CamVid/train").glob("0006R0*"))[::3]]))
            )
            fitted.info = structs.replace(fitted.info, conditions=usual_conditions(seen[:, :-2]))
            files = sorted((FOLDER / "CamVid/test").glob("Seq05*"))
            return fitted, [list(map(read_image, files[start : start + 48 : 4])) for start in (0, 60, 120)]
        if name == "Photos":
            photos = [each.picture() for each in wildlife(160, True)]
            return scorer("yolo", "wildlife").head, [
                photos[start : start + 12] for start in range(0, len(photos) - 12, 24)
            ]
        if name == "DAVIS":
            names = sorted(each.name for each in (FOLDER / "DAVIS/JPEGImages/480p").iterdir())[PARITY::4]
            return scorer("yolo", "coco").head, [([shot[0] for shot in davis(each, 48)] * 2)[:48:4] for each in names]
        return scorer("yolo", "wildlife").head, [
            [shot[0] for shot in pan(each, 12)] for each in wildlife(24, True)[PARITY::2]
        ]

    streams = cache(streams)

    def cell(name: str, change: Callable[[Image.Image], Image.Image] = lambda image: image, size: int = 640) -> str:
        fitted, images = streams(name)
        return (
            f"{sum(watched(fitted, samples(map(change, each), size)) is not None for each in images)} of {len(images)}"
        )

    def dusk(name: str) -> str:
        files = sorted(FOLDER.glob("CamVid/t*/0001TP*"))
        parts = [samples(map(read_image, files[start : start + 48 : 4])) for start in (0, 38, 76) if name == "CamVid"]
        return f"{sum(watched(streams(name)[0], each) is not None for each in parts)} of 3" if parts else "-"

    def familiar(name: str) -> str:
        if name in ("CamVid", "Photos"):
            return cell(name)
        own = clips("YOLO DAVIS") if name == "DAVIS" else clips("YOLO long pans")
        reports = sum(watched(streams(name)[0], each.samples * 2) is not None for each in own)
        return f"{reports} of {len(own)}, in {sum(len(each.samples) for each in own):,} frames"

    yield "Unchanged", familiar
    for title, change in CHANGES.items():
        yield f"{title}, within 50 frames", lambda name, change=change: cell(name, change)
    yield "Half the input size, within 50 frames", lambda name: cell(name, size=320)
    yield "Day to dusk, within 50 frames", dusk


def draw() -> None:
    """Of the tracks that are judged rightly, those whose per-frame flag changes most."""
    figure, axes = panels(1, 2, 4.5, 2.6)
    for axis, is_unknown, name in zip(axes[0], (False, True), ("YOLO long pans", "YOLO pans"), strict=True):
        own = (each for each in tracks(name) if each.is_unknown == is_unknown == any(each.verdicts[:60]))
        track = max(own, key=lambda each: np.count_nonzero(np.diff(each.p_values[:60] <= 0.05)))
        p_values, frames = track.p_values[:60], np.arange(len(track.p_values[:60]))
        axis.fill_between(
            frames, 1e-3, 1, track.verdicts[:60], color="#d55e00", alpha=0.2, step="mid", label="track flagged"
        )
        axis.semilogy(frames, p_values, ".-", color="#0072b2", label="each frame")
        axis.axhline(0.05, color="grey", linestyle=":")
        axis.set(
            title=f"{'An unknown' if is_unknown else 'A familiar'} animal",
            xlabel="Frame",
            ylabel="p-value",
            ylim=(1e-3, 1),
        )
    axes[0][0].legend(loc="lower right")
    write_whole(ROOT / "docs/tracks.png", as_png(figure))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    FOLDER, wanted = Path(sys.argv[1]), sys.argv[2:] or ["steadiness", "drift", "draw"]
    if "steadiness" in wanted:
        print_table(steadiness, ["YOLO pans", "YOLO long pans", "YOLO DAVIS", "DETR pans", "DETR DAVIS"], ())
    if "drift" in wanted:
        print_table(drift, ["Photos", "Pans", "DAVIS", "CamVid"], ())
    if "draw" in wanted:
        draw()
