"""An annotated video, and one line of JSON for each track. Both are written as they come, on a thread of their own."""

import json
import queue
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image

from detector_ood.core.errors import OODError, require
from detector_ood.core.outputs import PICTURE, TRACKS
from detector_ood.reports.pictures import Box, annotated, as_jpeg
from detector_ood.stream.tracks import MAX_GAP, NO_ID

_TICKS = 1000  # a second


class Frame(NamedTuple):
    image: Image.Image
    seconds: float
    boxes: Sequence[Box]  # `is_ood` is their track's verdict
    track_ids: Sequence[int]


class Outputs(NamedTuple):
    video: Path
    lines: Path
    crops: Path

    @classmethod
    def of(cls, folder: Path, stem: str) -> "Outputs":
        return cls(*(folder / f"{stem}{end}" for end in (".ood.mp4", ".tracks.jsonl", ".crops")))

    def check(self, source: Path) -> None:
        PICTURE.check(self.video)
        TRACKS.check(self.lines)
        if (
            self.lines.exists()
            and (first := self.lines.read_bytes().partition(b"\n")[0])
            and json.dumps(str(source.absolute())).encode() not in first
        ):
            raise OODError(f"{self.lines} has the tracks of another video, which would be lost. Choose another folder.")
        for crop in self.crops.glob("[0-9]*.jpg"):
            PICTURE.check(crop)


@dataclass
class _Track:
    first: tuple[int, float]  # a frame and its time
    last: tuple[int, float] = (0, 0)
    labels: Counter[str] = field(default_factory=Counter)
    is_ood: bool = False
    flagged_from: int | None = None
    best: tuple[int, Box, Image.Image] | None = None

    def add(self, number: int, frame: Frame, box: Box) -> None:
        self.last, self.is_ood = (number, frame.seconds), box.is_ood
        self.labels[box.label] += 1
        if box.is_ood and self.flagged_from is None:
            self.flagged_from = number
        if self.best is None or box.confidence > self.best[1].confidence:
            left, top, right, bottom = map(round, box.box)
            self.best = number, box, frame.image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _numbered(frame: Frame) -> list[Box]:
    pairs = zip(frame.boxes, frame.track_ids, strict=True)
    return [box if track == NO_ID else replace(box, label=f"{box.label} #{track}") for box, track in pairs]


class VideoWriter:
    """`close` finishes both files. The video is in fragments, so all but its end plays even after a kill."""

    def __init__(self, outputs: Outputs, source: str, rate: Any) -> None:
        self.outputs, self._source = outputs, source
        self.counts = Counter({"frames": 0, "familiar tracks": 0, "unknown tracks": 0})
        self._av, self._rate = require("av", extra="video"), rate
        self._queue: queue.Queue[Frame | None] = queue.Queue(8)
        self._tracks: dict[int, _Track] = {}
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def write(self, frame: Frame) -> None:
        if self._error:
            raise self._error
        self._queue.put(frame)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        if self._error:
            raise self._error

    def _run(self) -> None:
        frames = iter(self._queue.get, None)
        try:
            if first := next(frames, None):
                self._write_all(first, frames)
        except Exception as error:
            self._error = error
            for _ in frames:  # so that the other thread is never left waiting
                pass

    def _write_all(self, first: Frame, others: Any) -> None:
        self.outputs.crops.mkdir(parents=True, exist_ok=True)
        for crop in self.outputs.crops.glob("[0-9]*.jpg"):
            crop.unlink()
        options = {"movflags": "empty_moov+frag_keyframe+default_base_moof"}
        with (
            self._av.open(str(self.outputs.video.absolute()), "w", options=options) as container,
            self.outputs.lines.open("w", buffering=1) as lines,
        ):
            container.metadata["comment"] = PICTURE.marks[0].decode()
            stream, ticks = self._stream(container, first.image.size), -1
            for number, frame in enumerate(chain([first], others)):
                picture = self._av.VideoFrame.from_ndarray(
                    np.asarray(annotated(frame.image, _numbered(frame))), "rgb24"
                )
                picture.time_base = Fraction(1, _TICKS)
                picture.pts = ticks = max(round((frame.seconds - first.seconds) * _TICKS), ticks + 1)
                container.mux(stream.encode(picture))
                self.counts["frames"] += 1
                for box, track in zip(frame.boxes, frame.track_ids, strict=True):
                    if track == NO_ID and box.is_ood:
                        self.counts["unknown boxes outside any track"] += 1
                    if track != NO_ID:
                        self._tracks.setdefault(track, _Track((number, frame.seconds))).add(number, frame, box)
                lines.writelines(
                    [
                        self._ended(track)
                        for track, each in list(self._tracks.items())
                        if number - each.last[0] > MAX_GAP
                    ]
                )
            container.mux(stream.encode(None))
            lines.writelines(map(self._ended, list(self._tracks)))

    def _stream(self, container: Any, size: tuple[int, int]) -> Any:
        has_h264 = "libx264" in self._av.codecs_available
        stream = container.add_stream("libx264" if has_h264 else "mpeg4", self._rate)
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.codec_context.time_base, stream.codec_context.gop_size = Fraction(1, _TICKS), 30
        stream.options = {"preset": "ultrafast", "tune": "zerolatency", "threads": "1"} if has_h264 else {"b": "6M"}
        return stream

    def _ended(self, number: int) -> str:
        track = self._tracks.pop(number)
        assert track.best
        (best_frame, box, crop), path = track.best, self.outputs.crops / f"{number}.jpg"
        path.write_bytes(as_jpeg(crop))
        self.counts[
            "unknown tracks"
            if track.is_ood
            else "familiar tracks"
            if box.ood_p_value < 1
            else "tracks too weak to judge"
        ] += 1
        line = {
            "track": number,
            "source": self._source,
            "label": track.labels.most_common(1)[0][0],
            "is_ood": track.is_ood,
            "looks_like": box.looks_like,
            "first_frame": track.first[0],
            "last_frame": track.last[0],
            "first_flagged_frame": track.flagged_from,
            "seconds": [round(track.first[1], 3), round(track.last[1], 3)],
            "frames": track.labels.total(),
            "best": {"frame": best_frame, "box": box.box, "confidence": box.confidence, "ood_p_value": box.ood_p_value},
            "crop": str(path),
        }
        return json.dumps(line) + "\n"
