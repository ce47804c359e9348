import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from detector_ood import OODError, Records, extract, load_dataset
from detector_ood.capture.adapter import adapter_for
from detector_ood.data import read_image
from detector_ood.data.alterations import altered
from detector_ood.records.store import COLUMNS, RecordStore
from tests.support import CLASSES, toy_detector


def assert_same(records, others):
    for name in (*COLUMNS, "image_ids"):
        np.testing.assert_allclose(getattr(records, name), getattr(others, name), atol=1e-3)
    torch.testing.assert_close(records.views, others.views, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(records.twin_views, others.twin_views, atol=1e-3, rtol=1e-3)
    assert records.image_paths == others.image_paths


@pytest.fixture(scope="module")
def whole(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    return folder, extract(toy_detector(), toy_data, folder, class_names=CLASSES)


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole[0], tmp_path / "records")


def test_rows_belong_to_their_images(whole, toy_data, detector):
    records, last = whole[1], extract(detector, load_dataset(toy_data)[-1:], class_names=CLASSES)
    assert len(records.image_paths) == 118
    np.testing.assert_array_equal(records.boxes[records.image == 117], last.boxes)
    assert_same(records, extract(detector, toy_data, class_names=CLASSES, batch_size=5))


def test_resuming_redoes_only_what_is_missing(whole, folder, toy_data, detector):
    (folder / "shard-000001.safetensors").unlink()
    with pytest.raises(OODError, match="unfinished"):
        Records.load(folder)
    calls = []
    detector.register_forward_hook(lambda *_: calls.append(1))
    assert_same(extract(detector, toy_data, folder, class_names=CLASSES), whole[1])
    assert len(calls) == 118 - 64 + len(np.unique(whole[1].image[(whole[1].outcome == 0) & (whole[1].image >= 64)]))


def test_a_twin_is_its_box_in_an_altered_copy_through_any_selection(whole, toy_data, detector):
    folder, records = whole
    row = np.flatnonzero((records.twin >= 0) & (records.image > 64))[0]
    with torch.no_grad():
        [again] = adapter_for(detector).detect(
            [altered(read_image(records.image_paths[records.image[row]]), int(records.image[row]))], [], 0
        )
    overlap = box_iou(torch.from_numpy(records.boxes[row, None]), again.boxes)[0] * (
        again.labels == records.labels[row]
    )
    keep = np.arange(len(records)) % 3 == row % 3
    for chosen, at in (
        (records, row),
        (records[keep], row // 3),
        (Records.read(RecordStore.open(folder), keep=keep), row // 3),
        (records[:5].join(records), row + 5),
    ):
        assert torch.equal(chosen.twin_views["logits"][chosen.twin[at]], again.rows["logits"][overlap.argmax()])
    assert not len(extract(detector, toy_data, split="test", class_names=CLASSES).twin_views["logits"])


def test_a_folder_is_never_mixed(folder, toy_data, detector):
    with pytest.raises(OODError, match="another detector"):
        extract(toy_detector(1), toy_data, folder, class_names=CLASSES)
    with pytest.raises(OODError, match="other data"):
        extract(detector, load_dataset(toy_data).renamed({"newt": "cat"}), folder, class_names=CLASSES)


def test_damaged_and_newer_records_are_named(folder):
    (folder / "shard-000000.safetensors").write_bytes(b"x" * 99)
    with pytest.raises(OODError, match=r"shard-000000.safetensors is damaged.*Delete it"):
        Records.load(folder)
    (folder / "records.json").write_text('{"format_version": 9}')
    with pytest.raises(OODError, match="format version 9, newer"):
        Records.load(folder)


def test_a_damaged_image_stops_the_run_before_the_detector_starts(toy_data, detector, tmp_path):
    root = shutil.copytree(toy_data.parent, tmp_path / "data")
    (root / "test/images/9.png").write_bytes((root / "test/images/9.png").read_bytes()[:-300])
    detector.register_forward_hook(lambda *_: pytest.fail("the detector ran"))
    with pytest.raises(OODError, match=r"9\.png cannot be read"):
        extract(detector, root / "data.yaml", class_names=CLASSES)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8(detector, toy_data, tmp_path):
    photo = shutil.copy(toy_data.parent / "val/images/0.png", tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert extract(detector, tmp_path, class_names=CLASSES).image_paths == [str(photo)]


def test_two_processes_write_what_one_does(whole, toy_data, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [
        "-m",
        "detector_ood",
        "extract",
        toy_data,
        "-d",
        f"{toy_data.parent}/model.py:toy_detector",
        "-o",
        tmp_path,
    ]
    subprocess.run([*launch, *command], check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert_same(Records.load(tmp_path), whole[1])
