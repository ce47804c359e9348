"""Frames of video files, by PyAV."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detector_ood.core.errors import OODError, require
from detector_ood.core.files import StrPath
from detector_ood.core.spill import Spill
from detector_ood.data.dataset import DatasetBuilder
from detector_ood.data.held import Held
from detector_ood.data.images import read_image

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mpg", ".mpeg", ".mts", ".ts", ".wmv")
FRAMES_PER_SECOND = 5  # that a data set takes of a video; its neighbours would add little
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,asf"  # a playlist in disguise could make FFmpeg open anything
_AT = "#t="


def is_video(path: StrPath) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def is_camera(path: StrPath) -> bool:
    """A number that names no file, or a device such as `/dev/video0`."""
    return Path(path).is_char_device() or (str(path).isdecimal() and not Path(path).exists())


def _camera(av: Any, path: StrPath) -> Any:
    if sys.platform == "linux":
        return av.open(f"/dev/video{path}" if str(path).isdecimal() else str(path), format="v4l2")
    if sys.platform == "darwin":
        return av.open(str(path), format="avfoundation", options={"framerate": "30"})
    raise OODError("A camera can be read on Linux and macOS. Here, record a video, or use `Tracks` in your own loop.")


@contextmanager
def opened_video(path: StrPath) -> Iterator[tuple[Any, Any]]:
    """The container and its first video stream."""
    av = require("av", extra="video")
    try:
        with (
            _camera(av, path)
            if is_camera(path)
            else av.open(str(Path(path).absolute()), options={"format_whitelist": _CONTAINERS}) as container
        ):
            if not container.streams.video:
                raise OODError(f"{path} holds no video.")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise OODError(
            f"{path} cannot be read as a video, or not to its end ({error.strerror}). Convert it."
        ) from error


def upright(frame: Any) -> np.ndarray:
    """(H, W, 3) RGB, turned as a player turns it."""
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def read_video(path: Path, builder: DatasetBuilder, spill: Spill) -> None:
    """Each frame is called `clip.mp4#t=SECONDS`."""
    due = -np.inf
    with opened_video(path) as (container, stream):
        for frame in container.decode(stream):
            if frame.time is not None and frame.time >= due:
                due = frame.time + 0.99 / FRAMES_PER_SECOND
                builder.add(Path(f"{path}{_AT}{frame.time:.3f}"), path, held=Held.of(upright(frame), spill))


def read_picture(name: str) -> Image.Image:
    """An image file, or a frame by the name that `read_video` gave it."""
    path, separator, seconds = name.rpartition(_AT)
    if not (separator and is_video(path)):
        return read_image(name)
    with opened_video(path) as (container, stream):
        container.seek(int(max(float(seconds) - 0.001, 0) / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            if frame.time is not None and frame.time >= float(seconds) - 0.001:
                return Image.fromarray(upright(frame))
    raise OODError(f"{path} ends before {seconds} s. Use the video that the records came from.")
