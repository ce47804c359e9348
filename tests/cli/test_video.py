import json
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detector_ood import OODError, fit_ood, load_dataset
from detector_ood.data.video import read_picture
from tests.cli.test_faults import start
from tests.support import CLASSES, framework, picture, run, toy_detector, write_video

av = framework("av")


@pytest.fixture(scope="module")
def options(toy_data, tmp_path_factory):
    framework("trackers")
    fit_ood(toy_detector(), toy_data, class_names=CLASSES).save(
        flow := tmp_path_factory.mktemp("head") / "flow.safetensors"
    )
    return "--flow", flow, "-d", f"{toy_data.parent}/model.py:toy_detector"


def written(folder, stem):
    with av.open(str(folder / f"{stem}.ood.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    return times, [json.loads(line) for line in (folder / f"{stem}.tracks.jsonl").read_text().splitlines()]


def test_each_clip_gives_a_video_and_a_line_for_each_track(options, toy_data, tmp_path):
    for stem, index in (("plain", 0), ("striped", 1)):
        write_video(
            tmp_path / f"{stem}.mkv", [Image.open(toy_data.parent / f"test/images/{index}.png")] * 15, lossless=True
        )
    for _ in range(2):  # the second run passes over what the first wrote
        assert not run("predict", tmp_path, *options, "-o", tmp_path)
    (times, plain), (_, striped) = written(tmp_path, "plain"), written(tmp_path, "striped")
    np.testing.assert_allclose(times, np.arange(15) / 10, atol=0.002)
    assert np.mean([line["is_ood"] for line in plain]) < 0.3 < 0.5 < np.mean([line["is_ood"] for line in striped])
    for line in striped:
        left, top, right, bottom = map(round, line["best"]["box"])
        assert (Image.open(line["crop"]).size, line["last_frame"]) == ((right - left, bottom - top), 14)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_both_files_whole(options, tmp_path, stop):
    process = start("predict", write_video(tmp_path / "a.mp4", [picture(1)] * 5000), *options, "-o", tmp_path)
    while not (tmp_path / "a.tracks.jsonl").exists() and process.poll() is None:
        time.sleep(0.05)
    time.sleep(1)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    times, lines = written(tmp_path, "a")
    assert max(line["last_frame"] for line in lines) + 1 == len(times) < 5000
    assert all(Path(line["crop"]).exists() for line in lines)


def test_a_data_set_takes_five_frames_a_second_and_finds_them_again(tmp_path):
    data = load_dataset(write_video(tmp_path / "a.mp4", list(map(picture, range(60))), rate=30))
    assert (len(data), data.labelled) == (10, False)
    for sample in data[::3]:
        assert read_picture(str(sample.image_path)).tobytes() == sample.picture().tobytes()


@pytest.mark.parametrize("content", ["", "ffconcat version 1.0\nfile a.mp4\n"])
def test_what_is_no_video_is_named(tmp_path, content):
    write_video(tmp_path / "a.mp4", [picture(1)] * 3)
    (tmp_path / "b.mp4").write_text(content)
    with pytest.raises(OODError, match=r"b\.mp4 cannot be read as a video"):
        load_dataset(tmp_path / "b.mp4")
