"""Each page's `python` and `sh` blocks run in order, in a folder with the files that they speak of."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from detector_ood import fit_ood
from detector_ood.cli.predict import sample_photos
from detector_ood.core.recipe import load_recipe
from detector_ood.data import read_image
from tests.support import CLASSES, ROOT, framework, run, toy_detector

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(
        r"^```(python|python ultralytics|sh|yaml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )


@pytest.fixture(scope="module")
def head(toy_data):
    return fit_ood(toy_detector(), toy_data, class_names=CLASSES)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, toy_data, head, tmp_path, monkeypatch):
    shutil.copytree(toy_data.parent, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "val/images", tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    head.save("flow.safetensors")
    with open("model.py", "a") as file:
        file.write("\nbuild = toy_detector\n")
    framework("skimage")
    read_image(sample_photos()[0]).save("photo.jpg")
    scope = {"detector": toy_detector(), "names": CLASSES}
    for kind, text in blocks(page):
        if kind == "python ultralytics":
            scope["yolo"] = framework("tests.adapters.test_ultralytics").Ultralytics("yolo11n").build()
            scope["yolo"].model.names = {label: f"class {label}" for label in range(80)}
        if kind.startswith("python"):
            exec(text, scope)
        elif kind == "yaml":
            (tmp_path / "recipe.yaml").write_text(text)
            load_recipe("recipe.yaml")
        else:
            for command, *arguments in map(shlex.split, text.splitlines()):
                assert command in ("detector-ood", "make", "pip")
                assert command != "detector-ood" or not run(*arguments)


def test_the_example_adapter_passes_the_contract_as_the_page_says(tmp_path):
    adapter, test = (text for kind, text in blocks(ROOT / "docs/adapters.md") if kind == "python")
    (tmp_path / "test_grid.py").write_text(adapter.partition("\nadapter = ")[0] + test)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"^\d+ passed", done.stdout, re.M), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_shipped_head_tells_a_retina_from_an_astronaut(tmp_path):
    framework("transformers")
    photos = sample_photos()
    assert not run("predict", photos[0], photos[-1], "--out", tmp_path)
    results = json.loads((tmp_path / "predictions.json").read_text())
    best = [max(result["boxes"], key=lambda box: box["confidence"]) for result in results]
    assert [(box["label"], box["is_ood"]) for box in best] == [("person", False), ("umbrella", True)]
