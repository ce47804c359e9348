"""One graph from pixels to flags, on images other than the example."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, fit_ood, load_dataset, wrap_with_ood
from detector_ood.cli.detectors import load_detector
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES, picture
from detector_ood.testing.contract import detect, head_like
from tests.adapters import test_transformers, test_ultralytics, test_yolov5, test_yolov7
from tests.export.graphs import assert_same, notes_of, outputs_of
from tests.support import ROOT, run

# A head on 48 boxes has p-values 0.02 apart, and random weights give near-ties that rounding may break either way.
STEP = {"step": 0.05, "share": 0.9}


def batch(size, *seeds):
    return torch.stack([to_tensor(picture(seed, size)) for seed in seeds])


@torch.no_grad()
def with_nms(model, pixels, nms, **options):
    kept, scores = model.run_nms(nms, model(pixels)[0], **options)
    return [
        {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]} | each.fields()
        for rows, each in zip(kept, scores, strict=True)
    ]


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    """The trained YOLOv5n, exported by the command, and some photos."""
    folder, name = tmp_path_factory.mktemp("real"), f"{shared}/detectors/coco_yolov5n.py:build"
    detector = load_detector(name, "cpu")[0]
    head = fit_ood(detector, load_dataset(shared / "data/wildlife/instances_train.json")[::3])
    head.save(folder / "flow.safetensors")
    assert not run("export", folder / "flow.safetensors", "-d", name, "-o", folder / "model.onnx")
    return (
        wrap_with_ood(detector, head),
        folder / "model.onnx",
        load_dataset(shared / "data/wildlife/instances_test.json")[::60],
    )


def test_the_trained_yolo_on_photos_of_any_size_and_number(real):
    model, path, photos = real
    calls = [
        torch.stack([to_tensor(each.picture().resize(size)) for each in part])
        for size, part in (((640, 480), photos[:6]), ((416, 512), photos[6:]))
    ]
    calls.append(torch.zeros(1, 3, 64, 64))
    graphs = outputs_of(path, *({"pixels": each} for each in calls))
    for graph, pixels in zip(graphs, calls, strict=True):
        assert_same(graph, with_nms(model, pixels, test_yolov7.general.non_max_suppression))
    assert 0 < np.concatenate([each["is_ood"] for each in graphs]).mean() < 1
    assert graphs[-1]["boxes"].shape == (0, 4)
    assert (notes_of(path)["class_names"][20], notes_of(path)["preparation"]["size"]) == ("elephant", 640)


def test_the_cpp_example_prints_what_python_finds(real, tmp_path):
    model, path, photos = real
    assert shutil.which("make")
    subprocess.run(["make", "--quiet", "example"], cwd=ROOT, check=True)
    (image := photos[1].picture().resize((640, 470))).save(tmp_path / "photo.ppm")
    lines = subprocess.check_output(
        [ROOT / ".venv-cpp/bin/flag_boxes", path, tmp_path / "photo.ppm"], text=True
    ).splitlines()
    pixels = torch.nn.functional.pad(to_tensor(image), (0, 0, 5, 5), value=114 / 255)[None]
    [expected] = with_nms(model, pixels, test_yolov7.general.non_max_suppression)
    printed = np.array([line.split()[1:] for line in lines], dtype=float)
    assert [line.split()[0] == "unknown" for line in lines] == expected["is_ood"].tolist() != []
    np.testing.assert_allclose(printed[:, 2], expected["ood_p_value"], atol=0.01)
    np.testing.assert_allclose(printed[:, 3:], expected["boxes"] - torch.tensor([0, 5, 0, 5]), atol=0.1)


@pytest.mark.parametrize("name", ["training/yolov7-tiny", "training/yolov7-w6 fused", "bare", "hub"])
def test_yolov7_and_yolov5(name, tmp_path):
    is_v5 = "/" not in name
    case = test_yolov5.YOLOv5(name, tmp_path) if is_v5 else test_yolov7.YOLOv7(name)
    detector = case.build()
    case.enliven(detector, lambda: detector(batch((192, 128), 5, 6)))  # or these pictures would saturate its scores
    head, nms = (
        head_like(detect(detector, IMAGES)[1]),
        (test_yolov5 if is_v5 else test_yolov7).general.non_max_suppression,
    )
    wrap_with_ood(detector, head).export_onnx(
        tmp_path / "model.onnx", IMAGES[0] if name == "hub" else batch((128, 128), 1), conf=0.6
    )
    model, pixels = wrap_with_ood(detector, head), batch((192, 128), 5, 6)
    [graph] = outputs_of(tmp_path / "model.onnx", {"pixels": pixels})
    if name == "hub":
        model.conf = 0.6
        results = model([picture(seed, (192, 128)) for seed in (5, 6)], size=192)
        expected = [
            {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}
            | {key: getattr(results, key)[index] for key in FIELDS}
            for index, rows in enumerate(results.xyxy)
        ]
    else:
        expected = with_nms(model, pixels, nms, conf_thres=0.6)
    assert len(graph["scores"])
    assert_same(graph, [each | STEP for each in expected])


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n", "yolo26n end2end"])
def test_ultralytics_also_through_its_own_export(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = test_ultralytics.Ultralytics(name)
    detector, pixels = case.build(), batch((160, 96), 5, 6)
    case.enliven(detector, lambda: detector.model(pixels))
    model = wrap_with_ood(detector, head_like(detect(detector, IMAGES)[1]))
    if name == "yolo11n":
        model.export_onnx(path := tmp_path / "model.onnx", IMAGES[0])
    else:
        path = tmp_path / model.export(format="onnx", imgsz=128)
    [graph] = outputs_of(path, {"pixels": pixels})
    expected = [
        {"boxes": each.boxes.xyxy, "scores": each.boxes.conf, "labels": each.boxes.cls}
        | {key: getattr(each, key) for key in FIELDS}
        for each in model(pixels, verbose=False)
    ]
    assert len(graph["scores"]) == 40
    assert_same(graph, [each | STEP for each in expected])
    with pytest.raises(OODError, match="export_onnx"):
        model.train(False)
    for options in ({}, {"format": "engine"}, {"format": "onnx", "half": True}):
        with pytest.raises(OODError, match=r"lose the flags|no setting 'half'"):
            model.export(**options)


@pytest.mark.parametrize("name", [each for each in test_transformers.MODELS if " " not in each and each != "RfDetr"])
@torch.no_grad()
def test_hugging_face(name, tmp_path):
    case = test_transformers.Transformers(name, tmp_path)
    detector = case.build()
    model = wrap_with_ood(detector, head_like(detect(detector, IMAGES)[1]))
    model.export_onnx(path := tmp_path / "model.onnx", case.processor(images=IMAGES[0], return_tensors="pt"))
    images = (
        IMAGES[::-1]
        if name in ("Detr", "ConditionalDetr", "DabDetr")
        else [picture(seed, IMAGES[0].size) for seed in (5, 6)]
    )
    inputs = case.processor(images=images, return_tensors="pt")
    masks = {"pixel_mask": inputs.pixel_mask} if "pixel_mask" in inputs and model.ood_adapter._reads_mask else {}
    [graph], output = outputs_of(path, {"pixels": inputs.pixel_values, **masks}), model(**inputs)
    expected = case.predict(model, images)
    for index, each in enumerate(expected):
        mask = masks["pixel_mask"][index] if masks else torch.ones(inputs.pixel_values.shape[2:])
        each["boxes"] = box_convert(output.pred_boxes[index], "cxcywh", "xyxy") * torch.stack(
            [mask[0].sum(), mask[:, 0].sum()] * 2
        )
    assert_same(graph, [each | STEP for each in expected])


@torch.no_grad()
def test_the_trained_faster_rcnn_on_photos_of_any_size(aquarium, tmp_path):
    detector, names, data = aquarium
    model = wrap_with_ood(detector, fit_ood(detector, load_dataset(data, "val")[:30], class_names=names))
    example, *images = (to_tensor(each.picture()) for each in load_dataset(data, "test")[::55])
    model.export_onnx(tmp_path / "model.onnx", [example])
    images += [images[0][:, :300, :200], torch.zeros(3, 64, 64)]
    for graph, image in zip(
        outputs_of(tmp_path / "model.onnx", *({"pixels": each} for each in images)), images, strict=True
    ):
        assert_same(graph, model([image]))
