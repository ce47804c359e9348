"""The work of `detector-ood predict` on a video or a camera."""

import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from tqdm import tqdm

from detector_ood.api.scorer import HeadScorer
from detector_ood.cli.boxes import boxes_of
from detector_ood.core.detections import Detections
from detector_ood.core.errors import printable, require
from detector_ood.data.images import in_mode
from detector_ood.data.video import opened_video, upright
from detector_ood.reports.video import Frame, Outputs, VideoWriter
from detector_ood.stream.glimpses import Glimpses
from detector_ood.stream.tracks import NO_ID, Tracks


class Tracker:
    """Roboflow's ByteTrack. A box of `confidence` starts a track, and weaker ones keep it alive."""

    def __init__(self, confidence: float) -> None:
        self._detections = require("supervision", extra="video").Detections
        kind = require("trackers", extra="video").ByteTrackTracker
        self._tracker = kind(track_activation_threshold=confidence, high_conf_det_threshold=confidence)

    def __call__(self, found: Detections) -> list[int]:
        boxes, scores = (each.float().cpu().numpy() for each in (found.boxes, found.scores))
        tracked, ids = (
            self._tracker.update(self._detections(boxes, confidence=scores, class_id=np.arange(len(found)))),
            np.full(len(found), NO_ID),
        )
        ids[tracked.class_id] = tracked.tracker_id  # the class stands in for the row, which ByteTrack reorders
        return ids.tolist()


@torch.no_grad()
def predict_video(source: Path, scorer: HeadScorer, outputs: Outputs, min_confidence: float) -> None:
    adapter, least = scorer.adapter, min(min_confidence, scorer.head.info.min_confidence)
    tracker, tracks, glimpses = Tracker(min_confidence), Tracks(scorer.head, scorer.false_alarm_rate), Glimpses()
    scorer.monitor.reset()
    with opened_video(source) as (container, stream), _stoppable() as stop, ThreadPoolExecutor(1) as reader:
        writer, frames = (
            VideoWriter(outputs, str(source.absolute()), stream.guessed_rate or 30),
            _frames(container, stream),
        )
        coming = reader.submit(next, frames, None)
        try:
            with tqdm(total=stream.frames or None, desc=printable(source.name), unit="frame", disable=None) as progress:
                while not stop.is_set() and (frame := coming.result()):
                    coming, (image, seconds) = reader.submit(next, frames, None), frame
                    seen = image if adapter.image_mode == "RGB" else in_mode(image, adapter.image_mode)
                    [found] = adapter.checked(adapter.detect([seen], scorer.views, least))
                    found = found if (strong := found.scores >= least).all() else found[strong]
                    ids = tracker(found)
                    [scores] = scorer([found], glimpses.of_frame(ids))
                    boxes = zip(
                        boxes_of(found, scores, scorer, image.size),
                        tracks.update(ids, scores.p_value).tolist(),
                        ids,
                        strict=True,
                    )
                    shown = [
                        (replace(box, is_ood=verdict), track)
                        for box, verdict, track in boxes
                        if track != NO_ID or box.confidence >= min_confidence
                    ]
                    writer.write(Frame(image, seconds, [box for box, _ in shown], [track for _, track in shown]))
                    progress.update()
        finally:
            writer.close()
    counts = ", ".join(f"{count:,} {kind}" for kind, count in writer.counts.items())
    print(printable(f"{source.name}: {counts}. See {outputs.video} and {outputs.lines}"))
    if stop.is_set():
        raise KeyboardInterrupt


def _frames(container: Any, stream: Any) -> Iterator[tuple[Image.Image, float]]:
    for number, frame in enumerate(container.decode(stream)):
        yield Image.fromarray(upright(frame)), number / 30 if frame.time is None else frame.time


@contextmanager
def _stoppable() -> Iterator[threading.Event]:
    """Ctrl-C or a request to end sets the event, so the frame at hand and both files are finished first."""
    stop, kinds = threading.Event(), (signal.SIGINT, signal.SIGTERM)
    earlier = {
        each: signal.signal(each, lambda *_: stop.set())
        for each in kinds
        if threading.current_thread() is threading.main_thread()
    }
    try:
        yield stop
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)
