"""What the wrapper, extraction and the encoder cost beside a detector."""

import ctypes
import gc
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from msgspec.structs import replace
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

from benchmarks.places import AQUARIUM, RUNS, SHARED
from benchmarks.speed.timing import compare
from benchmarks.suite import from_file, shared_data
from detector_ood import OODHead, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.api.extraction import describe
from detector_ood.api.scorer import HeadScorer
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.encoder import Encoder
from detector_ood.capture.hub import from_hub
from detector_ood.capture.views import views_of
from detector_ood.cli.detectors import load_detector
from detector_ood.cli.video import predict_video
from detector_ood.core.conditions import conditions_of, usual_conditions
from detector_ood.core.inputs import checked_boxes
from detector_ood.core.recipe import load_recipe
from detector_ood.core.views import Source, from_source
from detector_ood.data import read_image
from detector_ood.data.video import opened_video
from detector_ood.fitting.fit import Material, fit_checkpoint
from detector_ood.reports.video import Outputs
from detector_ood.score.relief import Relief
from tests.adapters.test_torchvision import Torchvision
from tests.support import blobs, toy_detector, write_video

PHOTOS = [read_image(each.image_path).resize((640, 480)) for each in load_dataset(SHARED / "data/coco")[:8]]
PIXELS = torch.stack(list(map(to_tensor, PHOTOS)))
AQUARIUM_DETECTOR = f"{SHARED}/detectors/aquarium_frcnn.py:build"
Call = Callable[[Any, int], Any]  # runs a model, bare or wrapped, on that many photos


def full_size_head(model: Any) -> OODHead:
    """Recipe `default` with every term and a full bank of prototypes. The values do not matter for the time."""
    adapter, recipe = adapter_for(model), load_recipe("default", ["training.steps=1"])
    names = [name for name in recipe.views if name in adapter.all_views]
    sizes = {name: view.shape[1] for name, view in views_of(adapter.detect(PHOTOS[:1], names, 0.25), names).items()}
    good, bad = (checked_boxes(*blobs(count, adapter.label_count, sizes, count)) for count in (5200, 200))
    labels = list(map(str, range(adapter.label_count)))
    head = OODHead(fit_checkpoint(Material(good, labels, bad, detector=describe(adapter, labels)), recipe, seed=0))
    head.score.relief = Relief(from_source(Source.MAP, sizes))
    head.score.relief.keep(
        direction=torch.zeros(sum(sizes[name] for name in head.score.relief.view_names)), bias=torch.tensor(0.0)
    )
    conditions = np.stack([conditions_of(adapter.detect([photo], (), 0.25)[0]) for photo in PHOTOS[:5]])
    head.info = replace(head.info, conditions=usual_conditions(conditions))
    return head


def _torchvision(name: str) -> tuple[Any, Call]:
    call = lambda model, count: model([to_tensor(photo) for photo in PHOTOS[:count]])  # noqa: E731
    if name == "aquarium":
        return load_detector(AQUARIUM_DETECTOR, "cpu")[0], call
    case, model = Torchvision(name), detection.__dict__[name](weights_backbone=None, min_size=480).eval()
    case.enliven(model, lambda: call(model, 1))
    case.layers(model)[0].bias -= 6.5  # so that, as in a trained model, few candidates pass the threshold
    return model, call


def _detr() -> tuple[Any, Call]:
    name, size = "facebook/detr-resnet-50", {"shortest_edge": 480, "longest_edge": 640}
    pixels = from_hub("AutoImageProcessor", name)(PHOTOS, size=size, return_tensors="pt").pixel_values
    return from_hub("AutoModelForObjectDetection", name), lambda model, count: model(pixels[:count])


def _yolov7() -> tuple[Any, Call]:
    from tests.adapters.test_yolov7 import YOLOv7, yolo

    model = yolo.Model(str(files("cfg") / "deploy/yolov7.yaml")).eval()
    YOLOv7("").enliven(model, lambda: model(PIXELS[:1]))
    for layer in model.model[-1].m:
        layer.bias.view(3, -1)[:, 4] -= 5
    return model.fuse(), _with_nms


def _yolov5n() -> tuple[Any, Call]:
    return from_file("coco_yolov5n")[0], _with_nms


def _with_nms(model: Any, count: int) -> Any:
    from utils.general import non_max_suppression

    prediction = model(PIXELS[:count])[0]
    return (
        model.run_nms(non_max_suppression, prediction) if hasattr(model, "run_nms") else non_max_suppression(prediction)
    )


def _nano(name: str) -> tuple[Any, Call]:
    from tests.adapters.test_ultralytics import Ultralytics, ultralytics

    model, case = ultralytics.YOLO(f"{name}.yaml"), Ultralytics(name)
    model.overrides["max_det"] = 20
    case.enliven(model, lambda: model.model.eval()(PIXELS))
    for layer in case.layers(model):
        layer.bias -= 5.5

    def call(model: Any, count: int) -> Any:
        results = model.predict(PHOTOS[:count], verbose=False)
        torch.set_num_threads(1)  # a new predictor sets its own number
        return results

    return model, call


MODELS: dict[str, tuple[Callable[[], tuple[Any, Call]], int]] = {
    "aquarium Faster R-CNN": (partial(_torchvision, "aquarium"), 48),
    "YOLOv5n": (_yolov5n, 48),
    "YOLOv8n": (partial(_nano, "yolov8n"), 48),
    "YOLO11n": (partial(_nano, "yolo11n"), 48),
    "DETR": (_detr, 16),
    "YOLOv7": (_yolov7, 12),
    "Faster R-CNN": (partial(_torchvision, "fasterrcnn_resnet50_fpn"), 12),
    "RetinaNet": (partial(_torchvision, "retinanet_resnet50_fpn"), 12),
}


def wrapped() -> Iterator[str]:
    """Recipe `default` on 640 x 480 photos, against the bare detector."""
    for name, (build, rounds) in MODELS.items():
        with torch.no_grad():
            torch.manual_seed(0)
            model, call = build()
            scored = wrap_with_ood(model, full_size_head(model))
            boxes = len(adapter_for(model).detect(PHOTOS[:1], (), 0.25)[0])
            for count in (1, 8):
                result = compare(
                    partial(call, model, count),
                    partial(call, scored, count),
                    rounds if count == 1 else max(rounds // 8, 2),
                )
                yield f"{name}, batch {count}, {boxes} boxes on the first photo: {result.overhead}"


def extraction() -> Iterator[str]:
    """From JPEG to records, against the aquarium detector on tensors in memory."""
    detector, names = load_detector(AQUARIUM_DETECTOR, "cpu")
    data = load_dataset(AQUARIUM, "val")[:64]
    tensors = [to_tensor(read_image(each.image_path)) for each in data]
    bare = torch.no_grad()(lambda: [detector([tensor]) for tensor in tensors])
    yield compare(bare, partial(extract, detector, data, class_names=names, altered_images=0), rounds=3).speedup


def second_network() -> Iterator[str]:
    """A second network on the shared YOLO's boxes in the wildlife, against float32 on every box, one by one."""
    adapter = adapter_for(from_file("coco_yolov5n")[0])
    photos = [read_image(each.image_path) for each in shared_data("wildlife", "test")[::35]]
    for recipe, train in (("words", "train"), ("encoder", "encoder-train")):
        scorer = HeadScorer(adapter, fit_ood(RUNS / "yolo-wildlife" / train, recipe=recipe), 0.05)
        with torch.no_grad():
            found = [adapter.detect([photo], scorer.views, 0.2) for photo in photos]
        spec = scorer.head.info.recipe.encoder
        model, plain = from_hub("AutoModel", spec.name), Encoder(spec)
        model, size = getattr(model, "vision_model", model), 224 if spec.reads_text else spec.crop_size
        crops = torch.cat([plain.crops(each.picture(), each.in_picture) for [each] in found])
        crops = torch.nn.functional.interpolate(crops, size).split(1)
        jobs = torch.no_grad()(lambda: list(map(model, crops))), lambda: list(map(scorer, found))  # noqa: B023
        yield f"{recipe}, {len(crops)} boxes in {len(photos)} photos: {compare(*jobs, rounds=3).speedup}"


def memory() -> Iterator[str]:
    """Resident memory that wrapping adds."""

    def megabytes() -> float:
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        return psutil.Process().memory_info().rss / 1e6

    with torch.no_grad():
        toy, image = toy_detector(), [torch.rand(3, 64, 96)]
        scored = wrap_with_ood(toy, OODHead.fit(*blobs(600, 3, {"logits": 3, "backbone": 16, "mid": 12, "size": 1})))
        levels = []
        for calls in (200, 10_000):
            for _ in range(calls):
                scored([torch.rand_like(image[0])])
            levels.append(megabytes())
        yield f"over 10,000 calls of a small detector: {levels[1] - levels[0]:+.1f} MB"
        model, call = _detr()
        call(model, 1)
        before = megabytes()
        call(scored := wrap_with_ood(model), 1)
        yield f"DETR with its shipped head: {megabytes() - before:+.1f} MB"


def video() -> Iterator[str]:
    """`predict` on a video of 640 x 480, by the clock, against a loop that only decodes it and detects."""
    frames = [PHOTOS[index // 30].rotate(index % 30 / 5) for index in range(120)]
    for name, count in (("coco_yolov5n", 120), ("aquarium_frcnn", 40)):
        adapter = adapter_for(from_file(name)[0])
        with torch.no_grad(), TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            scorer, path = (
                HeadScorer(adapter, full_size_head(adapter), 0.05),
                write_video(Path(folder, "a.mp4"), frames[:count]),
            )

            def bare(adapter: Any = adapter, path: Path = path) -> None:
                with opened_video(path) as (container, stream):
                    for frame in container.decode(stream):
                        pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)[None] / 255
                        if hasattr(adapter, "last_layer"):
                            adapter._tools()[1](adapter.detector(pixels.contiguous())[0], 0.2)
                        else:
                            adapter.detector(list(pixels))

            ours = partial(predict_video, path, scorer, Outputs.of(Path(folder), "a"), 0.5)
            result = compare(bare, ours, rounds=3, clock=time.perf_counter)
        yield f"{name}: {result.speedup}"


def graph() -> Iterator[str]:
    """One graph in ONNX Runtime, against the same graph cut down to the detector and its NMS."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name in ("YOLOv5n", "YOLO11n", "DETR"):
        with torch.no_grad(), TemporaryDirectory() as folder:
            model, _ = MODELS[name][0]()
            pixels = PIXELS[:1]
            wrap_with_ood(model, full_size_head(model)).export_onnx(whole := f"{folder}/whole.onnx", pixels)
            onnx.utils.extract_model(
                whole, bare := f"{folder}/bare.onnx", ["pixels"], ["boxes", "scores", "labels"], check_model=False
            )
            jobs = (
                partial(onnxruntime.InferenceSession(each, options).run, None, {"pixels": pixels.numpy()})
                for each in (bare, whole)
            )
            yield f"{name}: {compare(*jobs, rounds=12 if name == 'DETR' else 40).overhead}"
