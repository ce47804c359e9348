"""Kills, Ctrl-C and a full disk, on real processes."""

import random
import resource
import signal
import subprocess
import sys
import time

import pytest

from detector_ood import OODHead, Records, extract
from tests.records.test_extract import assert_same
from tests.support import CLASSES, blobs, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def start(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "detector_ood", *arguments], stderr=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize(
    ("stop", "awaited"), [(signal.SIGKILL, "shard-000000.safetensors"), (signal.SIGINT, "records.json")]
)
def test_a_stopped_extraction_completes_on_the_next_run(toy_data, detector, tmp_path, stop, awaited):
    arguments = "extract", toy_data, "-d", f"{toy_data.parent}/model.py:toy_detector", "-o", tmp_path
    process = start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    while not (tmp_path / awaited).exists() and process.poll() is None:
        time.sleep(0.005)
    time.sleep(random.Random(stop).uniform(0, 0.05))
    process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode in (-signal.SIGKILL, 130)
    assert not run(*arguments)
    assert_same(Records.load(tmp_path), extract(detector, toy_data, class_names=CLASSES))


def test_a_full_disk_leaves_the_old_checkpoint_whole(toy_data, detector, tmp_path):
    extract(detector, toy_data, tmp_path / "records", split="val", class_names=CLASSES)
    OODHead.fit(*blobs(60)).save(flow := tmp_path / "flow.safetensors")
    before = flow.read_bytes()
    process = start(
        "fit",
        tmp_path / "records",
        "-o",
        flow,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (1, False)
    assert "earlier file there is unchanged" in errors
    assert flow.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flow.safetensors", "records"]
