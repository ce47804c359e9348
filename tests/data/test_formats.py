"""Data sets as labelling tools write them. Each case must give the one box below."""

import json
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

from detector_ood import OODError, load_dataset
from detector_ood.data import locate
from detector_ood.data.load import open_dataset

BOX = [10, 20, 40, 60]
ROW = "0 0.25 0.5 0.3 0.5"
IMAGE = object()  # stands for a 100 x 80 image
NAMES = "train: images\nnames: [cat]"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            Image.new("RGB", (100, 80)).save(root / name)
        else:
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def coco(image=None, annotation=None, more=(), categories=None):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 80} | (image or {})],
            "annotations": [
                {"id": 5, "image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40]} | (annotation or {}),
                *more,
            ],
            "categories": categories or [{"id": 1, "name": "cat"}],
        }
    )


def voc(header="", box=BOX, extra="", name="cat"):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<annotation>{header}<object><name> {name} </name>{extra}<bndbox>{corners}</bndbox></object></annotation>"


def yolo(row=ROW, config=NAMES):
    return {"data.yaml": config, "images/a.jpg": IMAGE, "labels/a.txt": row}


GOOD = {
    "coco": {"x.json": coco(), "a.jpg": IMAGE},
    "coco with a BOM": {"x.json": "\ufeff" + coco(), "a.jpg": IMAGE},
    "coco official": {
        "annotations/instances_val2017.json": coco(),
        "annotations/captions_val2017.json": '{"images": []}',
        "val2017/a.jpg": IMAGE,
        "train2017/a.jpg": b"other",
    },
    "coco from CVAT": {"annotations/instances_default.json": coco(), "images/default/a.jpg": IMAGE},
    "coco from Label Studio": {
        "result.json": coco({"file_name": "/data/upload/3/my%20a.jpg"}),
        "images/my a.jpg": IMAGE,
    },
    "coco from Roboflow": {
        "train/_annotations.coco.json": coco(categories=[{"id": 0, "name": "cat"}, {"id": 1, "name": "cat"}]),
        "train/a.jpg": IMAGE,
    },
    "coco with a Windows path": {
        "x.json": coco({"file_name": "C:\\Users\\x\\b\\A.JPG"}),
        "b/a.jpg": IMAGE,
        "c/a.jpg": b"other",
    },
    "coco after converting the images": {"x.json": coco(), "a.png": IMAGE},
    "coco with odd ids": {
        "x.json": coco({"id": "0"}, {"image_id": 0, "category_id": "90"}, categories=[{"id": 90.0, "name": "cat"}]),
        "a.jpg": IMAGE,
    },
    "coco with numbers as text": {
        "x.json": coco({"width": "100"}, {"bbox": ["10", "20", "30", "40"], "iscrowd": "0"}),
        "a.jpg": IMAGE,
    },
    "coco from a data frame": {"x.json": coco({"id": 1.0}, {"iscrowd": 0.0}), "a.jpg": IMAGE},
    "coco without sizes": {"x.json": coco({"width": 0, "height": None}), "a.jpg": IMAGE},
    "coco with a polygon only": {
        "x.json": coco(None, {"bbox": [], "segmentation": [[10, 20, 40, 30, 20, 60]]}),
        "a.jpg": IMAGE,
    },
    "coco with sizes of -1": {"x.json": coco({"width": -1, "height": -1}), "a.jpg": IMAGE},
    "coco with keypoints alone": {"annotations/person_keypoints_val.json": coco(), "val/a.jpg": IMAGE},
    "coco turned in CVAT": {
        "x.json": coco(None, {"bbox": [5, 25, 40, 30], "attributes": {"rotation": 270}}),
        "a.jpg": IMAGE,
    },
    "lvis": {
        "lvis_v1_val.json": coco({"file_name": None, "coco_url": "http://example.org/train2017/a.jpg"}),
        "train2017/a.jpg": IMAGE,
        "val2017/a.jpg": b"other",
    },
    "voc turned in CVAT": {
        "a.xml": voc(
            "",
            [5, 25, 45, 55],
            "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
        ),
        "a.jpg": IMAGE,
    },
    "voc with sizes of -1": {"a.xml": voc("<size><width>-1</width><height>-1</height></size>"), "a.jpg": IMAGE},
    "yolo with a confidence": yolo(f"{ROW} 0.9"),
    "yolo polygon with a confidence": yolo("0 0.1 0.25 0.4 0.3 0.2 0.75 0.9"),
    "yolo that lists an image": yolo(config="train: [images/a.jpg]\nnames: [cat]"),
    "voc": {"Annotations/a.xml": voc("<filename>a.jpg</filename>"), "JPEGImages/a.jpg": IMAGE},
    "voc renamed": {"b.xml": voc("<filename>old.jpg</filename>"), "b.JPG": IMAGE},
    "voc by its tag": {
        "xml/1.xml": voc("<filename>a</filename><size><width>0</width><height/></size>"),
        "img/a.png": IMAGE,
    },
    "voc with a part": {
        "a.xml": voc(extra="<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part>"),
        "a.jpg": IMAGE,
    },
    "voc dragged backwards": {"a.xml": voc(box=[40.0, 60, 10, 20]), "a.jpg": IMAGE},
    "voc in UTF-16": {"a.xml": voc().encode("utf-16"), "a.jpg": IMAGE},
    "yolo": yolo(),
    "yolo from Windows": yolo(
        f"\ufeff\r\n{ROW.replace(' ', chr(9))} \r\n\r\n", "\ufefftrain: D:\\set\\images\r\nnames:\r\n  0: cat\r\n"
    ),
    "yolo polygon": yolo("0 0.1 0.25 0.4 0.3 0.2 0.75"),
    "yolo pose": yolo(f"{ROW} 0.9 0.9 2 0 0 0", f"{NAMES}\nkpt_shape: [2, 3]"),
    "yolo pose without its shape": yolo(f"{ROW} 0.9 0.9 2 0 0 0"),
    "yolo from CVAT": yolo(config="Train: Train.txt\nnames: {0: cat}") | {"Train.txt": "data/images/a.jpg"},
    "yolo class as a float": yolo("0.0e0 2.5e-1 .5 .3 .5"),
    "yolo with gaps in ids": yolo("7" + ROW[1:], "train: images\nnames: {7: cat, 2: dog}"),
    "yolo from Roboflow": {
        "data.yaml": "train: ../train/images\ntest:\nnc: 1\nnames: [cat]",
        "train/images/a.jpg": IMAGE,
        "train/labels/a.txt": ROW,
    },
    "yolo from Ultralytics": {
        "set.yaml": "path: ../datasets/gone\ntrain: [images/train]\nnames: [cat]",
        "images/train/a.b.JPEG": IMAGE,
        "labels/train/a.b.TXT": ROW,
    },
    "yolo from labelImg": {"classes.txt": "dog\ncat\n\n", "a.jpg": IMAGE, "a.txt": "1" + ROW[1:], "._a.jpg": b"macOS"},
    "yolo from Label Studio": {
        "classes.txt": "cat",
        "notes.json": '{"categories": []}',
        "images/a.jpg": IMAGE,
        "labels/a.txt": ROW,
    },
    "yolo from Darknet": {
        "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names",
        "obj.names": "cat",
        "train.txt": "data/obj/a.jpg",
        "obj/a.jpg": IMAGE,
        "obj/a.txt": ROW,
    },
}


@pytest.mark.parametrize("files", GOOD.values(), ids=GOOD)
def test_each_export_gives_the_box(tmp_path, files):
    [sample] = load_dataset(write(tmp_path, files))
    assert (sample.class_names, sample.ignored.tolist()) == (["cat"], [False])
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)


BAD = {
    "an orphan box": (
        {"x.json": coco(None, {"image_id": 77}), "a.jpg": IMAGE},
        r"x.json, annotation id 5: image id 77",
    ),
    "an unlisted category": ({"x.json": coco(None, {"category_id": 9}), "a.jpg": IMAGE}, "id 5: category id 9"),
    "an id used twice": (
        {"x.json": coco(categories=[{"id": 1, "name": "a"}, {"id": 1, "name": "b"}])},
        "two categories have the id 1",
    ),
    "a short box": ({"x.json": coco(None, {"bbox": [1, 2, 3]})}, "id 5: `bbox` has 3"),
    "a negative width": (
        {"x.json": coco(None, {"bbox": [9, 9, -3, 3]}), "a.jpg": IMAGE},
        "id 5: the box has a negative",
    ),
    "resized images": (
        {"x.json": coco({"width": 200, "height": 160}), "a.jpg": IMAGE},
        "200x160, but the image is 100x80",
    ),
    "a missing image": ({"x.json": coco()}, "1 of 1 images were not found.*'a.jpg'"),
    "two candidates": ({"x.json": coco(), "b/a.jpg": IMAGE, "c/a.jpg": IMAGE}, "could be any of"),
    "truncated JSON": ({"x.json": coco()[:-9]}, "x.json is not a whole COCO"),
    "deep JSON": ({"x.json": '{"images": [], "x": ' + "[" * 200_000}, "x.json is not a whole COCO"),
    "an XML bomb": ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'}, "a.xml is not a valid"),
    "a decimal comma": ({"a.xml": voc(box=["1,5", 2, 3, 4])}, "a.xml.*object 1: <bndbox/xmin> holds '1,5'"),
    "CVAT's own XML": ({"annotations.xml": "<annotations/>"}, "Export as Pascal VOC"),
    "a class past the end": (yolo(f"{ROW}\n3{ROW[1:]}"), "a.txt, line 2: class 3 has no name"),
    "pixels": (yolo("0 25 40 30 40"), "line 1: the coordinates look like pixels"),
    "a sixth column": (yolo(f"{ROW} 17"), "line 1: 6 columns"),
    "labels in a list of records": ({"img/a.jpg": IMAGE, "det/x.json": '[{"name": "a.jpg", "box2d": {}}]'}, "x.json"),
    "labels in lines of JSON": (
        {"a.jpg": IMAGE, "metadata.jsonl": '{"file_name": "a.jpg", "bbox": []}'},
        "metadata.jsonl",
    ),
    "labels in one text file": ({"a.jpg": IMAGE, "all.txt": "img/a.jpg 10,20,40,60,0"}, "all.txt"),
    "labels in a binary file": ({"a.jpg": IMAGE, "cars_annos.mat": b"\0"}, "cars_annos.mat"),
    "only photos that cannot be read": ({"a.HEIC": b"x"}, "1 .heic photos"),
    "a track's id": (yolo(f"{ROW} 0.9 1"), "track's id"),
    "one image in another format": (yolo() | {"images/b.jpg": IMAGE, "images/b.json": "{}"}, "b.json labels an image"),
    "shares in COCO": ({"x.json": coco(None, {"bbox": [0.1, 0.1, 0.5, 0.5]}), "a.jpg": IMAGE}, "look like shares"),
    "NaN": (yolo("0 nan 0.5 0.1 0.1"), "line 1: a coordinate is not a finite"),
    "a wrong count": (yolo(config=f"{NAMES}\nnc: 2"), "counts 2 classes but names 1"),
    "a key twice": (yolo(config=f"{NAMES}\nnames: [dog]"), "(?s)data.yaml.*duplicate key"),
    "deep YAML": (yolo(config="names: " + "[" * 50_000), "nests deeper"),
    "huge YAML": (yolo(config="#" * 2**21), "the limit for such a file is 1 MiB"),
    "Latin-1": ({"classes.txt": "caf\xe9".encode("latin-1")}, "classes.txt is not UTF-8"),
    "a gap in the names": ({"classes.txt": "cat\n\ndog"}, "classes.txt, line 2 is empty"),
    "labels as CSV": ({"a.jpg": IMAGE, "_annotations.csv": ""}, "Export other formats"),
    "mixed formats": (
        {"a.jpg": IMAGE, "a.txt": ROW, "b.jpg": IMAGE, "b.xml": voc()},
        "mixes 1 Pascal VOC files with 1",
    ),
    "a namesake in another split": (
        {"annotations/instances_val.json": coco(), "images/train/a.jpg": IMAGE, "images/val/b.jpg": IMAGE},
        "images were not found",
    ),
    "labels without names": ({"a.jpg": IMAGE, "a.txt": ROW}, "add a `classes.txt`"),
    "labels elsewhere": ({"data.yaml": NAMES, "images/a.jpg": IMAGE, "txt/a.txt": ROW}, "None of the 1 images"),
    "a split that is gone": (
        yolo(config="train: images\nval: val/images\nnames: [cat]"),
        "images of `val` were not found",
    ),
    "a split folder that is gone": (
        yolo(config="train: images\nval: old/valid_set/images\nnames: [cat]"),
        "images of `val` were not found",
    ),
    "not an image": (yolo() | {"images/a.jpg": "<html>"}, "a.jpg cannot be read as an image"),
    "nothing": ({"readme.md": ""}, "has no images"),
}


@pytest.mark.parametrize(("files", "words"), BAD.values(), ids=BAD)
def test_damage_and_doubt_are_named(tmp_path, files, words):
    with pytest.raises(OODError, match=words):
        load_dataset(write(tmp_path, files))


@pytest.mark.parametrize("name", ["007", "1.50", "no", "null", "2024-01-02", "pot plant", "b\xe9b\xe9", "=1+1"])
def test_class_names_stay_as_written(tmp_path, name):
    assert load_dataset(write(tmp_path, yolo(config=f"train: images\nnames: [{name}]")))[0].class_names == [name]


def test_file_names_from_macos(tmp_path):
    files = {"x.json": coco({"file_name": "\xe9.jpg"}), unicodedata.normalize("NFD", "\xe9.jpg"): IMAGE}
    assert len(load_dataset(write(tmp_path, files))) == 1


def test_yaml_runs_no_code(tmp_path):
    write(tmp_path, yolo(config=f"{NAMES}\ndownload: !!python/object/apply:os.mkdir [{tmp_path}/ran]"))
    assert len(load_dataset(tmp_path)) == 1
    assert not (tmp_path / "ran").exists()


def test_everything_mended_or_left_out_is_counted_and_shown(tmp_path, caplog):
    rows = f"{ROW}\n0 0.5 0.5 0 0.2\n0 1.5 0.5 0.2 0.2\n0 0.95 0.5 0.2 0.25"
    dataset = load_dataset(write(tmp_path, yolo(rows) | {"images/b.jpg": IMAGE, "labels/gone.txt": ROW}))
    np.testing.assert_allclose(dataset[0].boxes, [BOX, [85, 30, 100, 50]], atol=1e-4)
    assert dataset[1].boxes.shape == (0, 4)
    assert sorted(dataset.notes.values()) == [1, 1, 1, 2]
    assert all(note in caplog.text for note in dataset.notes)


def test_crowd_and_difficult_boxes_are_marked(tmp_path):
    [crowd] = load_dataset(
        write(tmp_path / "1", {"x.json": coco(None, {"iscrowd": 1, "segmentation": {"counts": "x"}}), "a.jpg": IMAGE})
    )
    [hard] = load_dataset(write(tmp_path / "2", {"a.xml": voc(extra="<difficult>1</difficult>"), "a.jpg": IMAGE}))
    assert [(*each.ignored, *each.crowd) for each in (crowd, hard)] == [(True, True), (True, False)]


@pytest.mark.parametrize(
    "files",
    [
        {
            name: content
            for part in ("train", "valid")
            for name, content in {f"annotations/my_{part}_coco.json": coco(), f"images/{part}/a.jpg": IMAGE}.items()
        },
        {
            f"{part}/{name}": content
            for part in ("train", "valid")
            for name, content in {"labels.json": coco(), "data/a.jpg": IMAGE}.items()
        },
        {
            f"{part}/{name}": content
            for part in ("train", "valid")
            for name, content in {"_annotations.coco.json": coco(), "a.jpg": IMAGE}.items()
        },
        {
            f"{part}/{name}": content
            for part in ("train", "valid")
            for name, content in {"a.xml": voc(), "a.jpg": IMAGE}.items()
        },
        {
            f"{kind}/{part}/a.{end}": content
            for part in ("train", "valid")
            for kind, end, content in (("ann", "xml", voc()), ("img", "jpg", IMAGE))
        },
        {
            f"{part}/{name}": content
            for part in ("train", "valid")
            for name, content in {"_darknet.labels": "cat", "a.txt": ROW, "a.jpg": IMAGE}.items()
        },
        {
            "ImageSets/Main/val.txt": "valid\n",
            "ImageSets/Main/train.txt": "t",
            "Annotations/t.xml": voc(),
            "Annotations/valid.xml": voc(),
            "JPEGImages/t.jpg": IMAGE,
            "JPEGImages/valid.jpg": IMAGE,
        },
    ],
)
def test_splits(tmp_path, files):
    write(tmp_path, files)
    [sample] = load_dataset(tmp_path, "val")
    assert "valid" in str(sample.image_path.relative_to(tmp_path))
    assert len(load_dataset(tmp_path)) == 2
    with pytest.raises(OODError, match="no single split called 'test'"):
        load_dataset(tmp_path, "test")


def test_voc_splits_by_year_and_by_camera(tmp_path):
    for year in ("VOC2007", "VOC2012"):
        for camera, split in (("one", "trainval"), ("two", "test")):
            files = {f"Annotations/{camera}/a.xml": voc(), f"JPEGImages/{camera}/a.jpg": IMAGE}
            write(tmp_path / year, files | {f"ImageSets/Main/{split}.txt": f"{camera}/a"})
    assert [each.image_path.parent.name for each in open_dataset(tmp_path, None, ("train", "trainval"))] == ["one"] * 2
    with pytest.raises(OODError, match="no single split called 'val'"):
        open_dataset(tmp_path, None, ("val",))


@pytest.mark.parametrize(
    "entry", ["train: ../b/images", "train: {root}/b/images", "path: b\ntrain: images", "path: kept\ntrain: images"]
)
def test_a_written_path_that_exists_wins(tmp_path, monkeypatch, entry):
    write(tmp_path / "a", yolo(config=f"{entry.format(root=tmp_path)}\nnames: [cat]"))
    write(meant := tmp_path / ("sets/kept" if "kept" in entry else "b"), yolo())
    write(tmp_path, {"Ultralytics/settings.json": json.dumps({"datasets_dir": str(tmp_path / "sets")})})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    assert load_dataset(tmp_path / "a")[0].image_path == meant / "images/a.jpg"


def test_a_count_without_names_gives_ultralytics_names(tmp_path):
    assert load_dataset(write(tmp_path, yolo(config="train: images\nnc: 2"))).class_names == ["class_0", "class_1"]


def test_a_class_called_train_is_no_split_and_notes_are_no_labels(tmp_path):
    notes = {"README.txt": "Taken on 1 2 3 4 May", "times.csv": "a.jpg,12:00", "unlabelled/list.txt": "a.jpg"}
    write(tmp_path, {"bus/a.jpg": IMAGE, "train/b.jpg": IMAGE, "bus/c.heic": b"x"} | notes)
    dataset = load_dataset(tmp_path, "train")
    assert (len(dataset), list(dataset.notes.values())) == (2, [1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that tells case")
def test_names_that_differ_in_case_alone_keep_their_own_labels(tmp_path):
    images = {"images/Ab.jpg": IMAGE, "images/ab.jpg": IMAGE}
    in_yolo = {"data.yaml": "train: images\nnames: [cat, dog]", "labels/Ab.txt": ROW, "labels/ab.txt": "1" + ROW[1:]}
    in_voc = {"Annotations/Ab.xml": voc(), "Annotations/ab.xml": voc(name="dog"), "ImageSets/Main/train.txt": "Ab\nab"}
    for name, labels in (("yolo", in_yolo), ("voc", in_voc)):
        dataset = load_dataset(write(tmp_path / name, images | labels), "train")
        assert {each.image_path.stem: each.class_names for each in dataset} == {"Ab": ["cat"], "ab": ["dog"]}
    (tmp_path / "yolo/labels/ab.txt").unlink()
    assert [each.class_names for each in load_dataset(tmp_path / "yolo")] == [["cat"], []]


@pytest.mark.parametrize(("stated", "expected"), [((100, 80), [60, 20, 90, 60]), ((80, 100), BOX)])
def test_an_upside_down_image_follows_the_convention_of_the_sideways_ones(tmp_path, stated, expected):
    for name, orientation in (("a", 3), ("b", 6)):
        (exif := Image.Exif())[0x112] = orientation
        Image.new("RGB", (100, 80)).save(tmp_path / f"{name}.jpg", exif=exif)
    content = json.loads(coco())
    content["images"].append({"id": 2, "file_name": "b.jpg", "width": stated[0], "height": stated[1]})
    assert load_dataset(write(tmp_path, {"x.json": json.dumps(content)}))[0].boxes.tolist() == [expected]


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": coco().replace('"images": [', '"images": [{"id": 2, "file_name": "gone.jpg"}, '), "a.jpg": IMAGE},
        {"a.xml": voc(), "gone.xml": voc(), "a.jpg": IMAGE},
        yolo(config="train: list.txt\nnames: [cat]") | {"list.txt": "images/a.jpg\nimages/gone.jpg"},
    ],
)
def test_missing_images_are_skipped_on_request_and_counted(tmp_path, files):
    with pytest.raises(OODError, match="skip_missing"):
        load_dataset(write(tmp_path, files))
    dataset = load_dataset(tmp_path, skip_missing=True)
    assert (len(dataset), dataset.notes["listed images that are missing (left out)"]) == (1, 1)


def test_work_grows_in_step_with_clips_whose_frames_share_their_names(tmp_path, monkeypatch):
    calls, counts = [], []
    monkeypatch.setattr(locate, "folded", lambda name: calls.append(name) or name)
    for clips in (20, 80):
        files = {"ImageSets/Main/train.txt": "\n".join(f"clip{each}/0" for each in range(clips))}
        for each in range(clips):
            files |= {f"Annotations/clip{each}/0.xml": voc(), f"frames/clip{each}/0.png": IMAGE}
        assert len(load_dataset(write(tmp_path / str(clips), files), "train")) == clips
        counts.append(len(calls))
    assert counts[1] - counts[0] < 5 * counts[0]


@pytest.mark.parametrize("folder", ["inputs", "inputs/new"])
def test_reported_cases(shared, folder):
    subprocess.run([sys.executable, shared / "inputs/check.py", shared / folder], check=True)


@pytest.mark.parametrize(("path", "images"), [("aquarium/data.yaml", 638), ("bccd", 364), ("coco", 120)])
def test_public_data_opens_as_it_is(shared, path, images):
    dataset = load_dataset(shared / "data" / path)
    assert len(dataset) == images
    assert path != "bccd" or dataset.notes["boxes without area inside their image (left out)"] == 2


def test_four_exports_of_one_set_agree(shared, tmp_path):
    source = shared / "data/four_exports"
    write(tmp_path, {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.*")})
    for name, size in json.loads((source / "sizes.json").read_text()).items():
        Image.new("L", size).save(tmp_path / "voc" / name)
        (tmp_path / "yolo/obj_train_data" / name).symlink_to(tmp_path / "voc" / name)
    (tmp_path / "images").symlink_to(tmp_path / "voc")
    readings = [
        sorted(
            (each.image_path.name, name, *box)
            for each in load_dataset(tmp_path / path)
            for name, box in zip(each.class_names, each.boxes.round().tolist(), strict=True)
        )
        for path in ("instances_default.json", "instances_v2.json", "voc", "yolo")
    ]
    assert len(readings[0]) == 273
    assert readings[0] == readings[1] == readings[2] == readings[3]
