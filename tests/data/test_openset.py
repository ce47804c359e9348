import json

import numpy as np
import pytest

from detector_ood import OODError, load_dataset
from detector_ood.data.openset import PROTOCOLS, open_set_split
from tests.support import run


def test_no_unknown_object_is_trained_on_and_no_image_is_used_twice(toy_data, tmp_path):
    assert not run("split", toy_data, "--known", "cat, dog", "-o", tmp_path)
    source = {each.image_path: each for each in load_dataset(toy_data)}
    splits = [load_dataset(tmp_path, name) for name in ("train", "val", "test")]
    assert sorted(each.image_path for split in splits for each in split) == sorted(source)
    assert [len(split) for split in splits] == [64, 21, 33]
    assert splits[0].class_names == splits[1].class_names == ["cat", "dog"]
    for each in splits[2]:
        assert each.class_names == source[each.image_path].class_names
        np.testing.assert_allclose(each.boxes, source[each.image_path].boxes, atol=1e-3)
    assert "exists" in run("split", toy_data, "--known", "cat", "-o", tmp_path)


def test_a_given_test_set_is_kept_whole(toy_data, tmp_path):
    assert not run("split", toy_data, "--known", "cat,dog", "--test-split", "test", "-o", tmp_path)
    assert [len(load_dataset(tmp_path, name)) for name in ("train", "val", "test")] == [56, 38, 24]


def test_a_misspelt_class(toy_data):
    with pytest.raises(OODError, match="no class 'cta'"):
        open_set_split(load_dataset(toy_data), ["cta"], {"train": 1})


def test_the_protocols_are_the_first_classes_of_coco_and_voc(shared):
    categories = json.loads((shared / "data/coco/instances_120.json").read_text())["categories"]
    assert PROTOCOLS["coco-os"] == [each["name"] for each in categories[:50]]
    assert PROTOCOLS["voc-os"] == sorted((shared / "data/four_exports/yolo/obj.names").read_text().split())[:15]
