import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

from detector_ood import OODError, OODHead, Records, discover, fit_ood, load_dataset
from detector_ood.discovery.grouping import linked, repeats
from detector_ood.discovery.groups import group_boxes
from tests.support import CLASSES, framework, run, toy_detector, write_video


@given(st.integers(2, 60), st.floats(-0.2, 0.8), st.integers(0, 99))
def test_linkage_is_scikit_learns(count, likeness, seed):
    vectors = normalize(torch.randn(count, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.double))
    oracle = AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=1 - likeness)
    assert adjusted_rand_score(linked(vectors, likeness), oracle.fit_predict(vectors)) == 1


def test_one_object_in_many_frames_or_under_two_labels_is_one():
    looks, image = normalize(torch.randn(3, 64)), np.arange(200).repeat(3)
    vectors, boxes = looks.repeat(200, 1), np.tile([[0.0, 0, 9, 9], [0, 0, 9, 10], [20, 20, 30, 30]], (200, 1))
    assert repeats(vectors, boxes, image).tolist() == [0, 0, 2] * 200


@pytest.mark.parametrize("kinds", [1, 4])
def test_the_number_of_groups_is_found_and_the_new_things_come_before_false_alarms(field, kinds):
    kind = np.concatenate([np.zeros(2000, int), np.arange(1, kinds + 1).repeat(30)])
    features = 1.2 * torch.randn(kinds + 1, 200)[kind] + torch.randn(len(kind), 200)
    records = Records.load(field / "out/records")[np.zeros(len(kind), int)]
    records = replace(records, views={"backbone": features}, image=9 * np.arange(len(kind)))
    groups = group_boxes(records, (kind > 0) | (np.arange(len(kind)) % 20 == 0), lambda rows: None)
    assert sorted(kind[group.rows].tolist() for group in groups[:kinds]) == [
        [each] * 30 for each in range(1, kinds + 1)
    ]


@pytest.fixture(scope="module")
def field(toy_data, tmp_path_factory):
    """A folder in which `discover` has run. One class has a name that would be markup."""
    folder, names = tmp_path_factory.mktemp("field"), [*CLASSES[:2], "</script><b>&"]
    shutil.copytree(toy_data.parent / "test/images", folder / "photos")
    fit_ood(toy_detector(), load_dataset(toy_data, "train").renamed({"dog": names[2]}), class_names=names).save(
        folder / "flow.safetensors"
    )
    options = (
        "--flow",
        folder / "flow.safetensors",
        "-d",
        f"{toy_data.parent}/model.py:toy_detector",
        "-o",
        folder / "out",
    )
    for _ in range(2):
        assert not run("discover", folder / "photos", *options, "--second-network", "none")
    return folder


def found(field):
    return discover(field / "out/records", field / "flow.safetensors", second_network="none")


def test_the_groups_are_the_flagged_boxes_from_any_source(field, tmp_path):
    groups, head = found(field), OODHead.load(field / "flow.safetensors")
    flagged = head(groups.records.views, groups.records.labels).is_ood.nonzero()[:, 0].tolist()
    assert sorted(row for group in groups for row in group.rows) == flagged != []
    pictures = [each.picture() for each in load_dataset(field / "photos")]
    in_memory = discover(pictures, head, toy_detector(), second_network="none")
    assert [group.rows.tolist() for group in in_memory] == [group.rows.tolist() for group in groups]
    write_video(tmp_path / "clip.mkv", pictures, rate=5, lossless=True)
    filmed = discover(tmp_path / "clip.mkv", head, toy_detector(), second_network="none", out=tmp_path / "records")
    assert [group.rows.tolist() for group in filmed] == [group.rows.tolist() for group in groups]
    root = discover(tmp_path / "records", head, second_network="none").save_coco(tmp_path / "groups.json")
    assert sum(len(each.boxes) for each in load_dataset(tmp_path / "groups.json")) == sum(
        len(each.objects) for each in groups
    )
    assert root == tmp_path / "frames"


def test_coco_goes_out_and_comes_back_as_answers(field, tmp_path, caplog, capsys):
    groups, content = found(field), json.loads((field / "out/groups.json").read_text())
    rows = [row for group in groups for row in group.objects]
    np.testing.assert_allclose(
        [each["bbox"][:2] for each in content["annotations"]], groups.records.boxes[rows, :2], atol=0.01
    )
    content["categories"].append({"id": 99, "name": "newt"})
    fine = next(each["id"] for each in content["categories"] if each["name"] == "fine")
    for each, category in zip(content["annotations"], (99, 99, fine), strict=False):
        each["category_id"] = category
    for image in content["images"]:
        image["file_name"] = ("images\\0a1b2c3d-", "/data/local-files/?d=")[image["id"] % 2] + image[
            "file_name"
        ]  # Label Studio's
    (answers := tmp_path / "result.json").write_text(json.dumps(content))
    arguments = "teach", field / "flow.safetensors", answers, "-o", tmp_path / "taught.safetensors"
    assert "--records" in run(*arguments)
    assert not run(*arguments, "--records", field / "out/records")
    assert "still have their group's label" in caplog.text
    assert "'newt' (2), as fine (1)" in capsys.readouterr().out
    judged = groups.records[rows[:3]]
    assert OODHead.load(arguments[-1])(judged.views, judged.labels).is_ood.tolist() == [True, True, False]


@pytest.fixture(scope="module")
def browser():
    playwright = framework("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def test_a_person_answers_by_mouse_and_keyboard_and_the_head_learns_it(field, browser, tmp_path):
    page, errors, requests = browser.new_context(offline=True).new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((field / "out/review.html").as_uri())
    groups, (first, second) = found(field), (page.locator("section").nth(index) for index in (0, 1))
    assert page.locator("h2").all_text_contents() == [f"{index}. {group}" for index, group in enumerate(groups, 1)]
    assert not page.locator("b").count()

    page.keyboard.type('nnewt "x"\n')  # names the first group
    for key in ("ArrowRight", "f", "Enter"):  # but its first box is fine
        page.keyboard.press(key)
    assert page.locator("dialog img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 96
    for key in ("Escape", "Escape", "u"):  # the group's answer spares that box
        page.keyboard.press(key)
    page.locator("h1").click()
    page.keyboard.press("f")  # with nothing in focus, nothing is answered
    second.get_by_role("button", name=re.compile(r"All \d+ fine")).click()
    second.locator("figure").first.hover()
    second.locator("figure").first.get_by_role("button", name="unknown").click()
    status = page.locator("#status").text_content()
    page.reload()
    assert (page.locator("#status").text_content(), first.locator("input").input_value()) == (status, 'newt "x"')
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(answers := tmp_path / "answers.json")
    assert not errors
    assert all(url.startswith(("file:", "data:", "blob:")) for url in requests)

    taught, counts = (
        OODHead.load(field / "flow.safetensors").teach(answers=answers),
        [len(each.objects) for each in groups],
    )
    assert taught.taught == {None: counts[1], 'newt "x"': counts[0] - 1, "unknown": 1}
    judged = groups.records[np.concatenate([groups[0].objects[:2], groups[1].objects[:2]])]
    assert taught(judged.views, judged.labels).is_ood.tolist() == [False, True, True, False]
    answers.write_text(answers.read_text()[:-99])
    with pytest.raises(OODError, match="not a whole file of answers"):
        taught.teach(answers=answers)


def test_a_second_round_sets_apart_what_was_taught(field):
    groups = found(field)
    taught = OODHead.load(field / "flow.safetensors").teach({"Newt": groups.records[groups[0].rows]})
    taught = taught.teach({"newt?": groups.records[groups[1].rows]})
    last = discover(groups.records, taught, second_network="none")[-1]
    assert repr(last).startswith("Newt (already taught)")
    assert {*groups[0].rows, *groups[1].rows} <= {*last.rows}
