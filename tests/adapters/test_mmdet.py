import copy
import json

import numpy as np
import pytest
import torch
from PIL.Image import fromarray

from detector_ood import OODError, evaluate, extract, fit_ood, load_dataset, wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.core.scores import FIELDS
from detector_ood.testing.case import IMAGES
from detector_ood.testing.contract import Contract, assert_same_predictions, detect, head_like, network_input
from tests.support import ROOT, framework, picture, run

framework("mmdet")

from mmdet.apis import DetInferencer, inference_detector, init_detector  # noqa: E402
from mmdet.models import DetTTAModel, RetinaHead  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmengine import TRANSFORMS, Config, Registry  # noqa: E402
from mmengine.runner import Runner  # noqa: E402

from tests.adapters.mmdet_zoo import PIPELINE, MMDet, as_dicts, initialised, small_config  # noqa: E402

RCNN = ["roi_head.bbox_head.fc_cls"]
RETINANET = MMDet("retinanet/retinanet_r18_fpn_1x_coco.py", ["bbox_head.retina_cls"])
CASES = [
    MMDet("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", RCNN, softmax=True),
    MMDet("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", RCNN, softmax=True),
    MMDet(
        "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
        [f"roi_head.bbox_head.{i}.fc_cls" for i in range(3)],
        softmax=True,
    ),
    RETINANET,
    MMDet("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", ["bbox_head.conv_cls"], exact=False),
    MMDet("atss/atss_r50_fpn_1x_coco.py", ["bbox_head.atss_cls"], exact=False),
    MMDet("gfl/gfl_r50_fpn_1x_coco.py", ["bbox_head.gfl_cls"]),
    MMDet("ssd/ssd300_coco.py", [f"bbox_head.cls_convs.{i}.0" for i in range(6)], softmax=True),
    MMDet("yolox/yolox_tiny_8xb8-300e_coco.py", [f"bbox_head.multi_level_conv_cls.{i}" for i in range(3)], exact=False),
    MMDet("rtmdet/rtmdet_tiny_8xb32-300e_coco.py", [f"bbox_head.rtm_cls.{i}" for i in range(3)]),
    MMDet("detr/detr_r18_8xb2-500e_coco.py", ["bbox_head.fc_cls"], softmax=True),
    MMDet("dino/dino-4scale_r50_8xb2-12e_coco.py", ["bbox_head.cls_branches.5"]),
]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=CASES, ids=lambda case: case.name.partition("/")[0])
    @staticmethod
    def case(request):
        return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder: a config, its checkpoint, and data labelled with the model's own boxes."""
    root = tmp_path_factory.mktemp("project")
    torch.manual_seed(0)
    model, names = RETINANET.build(), ["cat", "dog", "newt"]
    torch.save({"state_dict": model.state_dict(), "meta": {"dataset_meta": {"classes": names}}}, root / "weights.pth")
    for split, seeds in (("train", range(12)), ("test", range(12, 18))):
        images, annotations = [], []
        for seed in seeds:
            picture(seed).save(root / f"{seed}.png")
            images.append({"id": seed, "file_name": f"{seed}.png", "width": 96, "height": 64})
            [found] = RETINANET.predict(model, [picture(seed)])
            for (x0, y0, x1, y1), label in zip(found["boxes"].tolist(), found["labels"].tolist(), strict=True):
                if min(x1 - x0, y1 - y0) < 1:  # MMDetection's data set drops these
                    continue
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": seed, "category_id": 3 if seed > 15 else label, **box}
                )
        categories = [{"id": index, "name": name} for index, name in enumerate([*names, "yeti"])]
        (root / f"{split}.json").write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )

    config = small_config(RETINANET.name)
    for split in ("train", "test"):
        dataset = {
            "type": "CocoDataset",
            "data_root": str(root),
            "ann_file": f"{split}.json",
            "data_prefix": {"img": ""},
        }
        dataset |= {"metainfo": {"classes": names}, "pipeline": PIPELINE, "test_mode": split == "test"}
        config[f"{split}_dataloader"].update(dataset=dataset, num_workers=0, persistent_workers=False)
    config.test_evaluator.ann_file = str(root / "test.json")
    config.merge_from_dict(
        {"load_from": str(root / "weights.pth"), "work_dir": str(root / "work"), "log_level": "ERROR"}
    )
    config.dump(root / "base.py")
    assert not run("fit", root / "base.py", "-d", f"{root}/base.py:{root}/weights.pth", "-o", root / "flow.safetensors")

    # The example config, pointed at this project.
    example = (ROOT / "configs/mmdet/faster-rcnn_ood.py").read_text()
    example = example.replace("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "base.py")
    (root / "ood.py").write_text(example.replace("flow.safetensors", str(root / "flow.safetensors")))
    return root


def load(project, config):
    return init_detector(str(project / config), str(project / "weights.pth"), device="cpu", palette="random")


def test_the_config_entry_works_through_inference_detector(project):
    bare, scored = load(project, "base.py"), load(project, "ood.py")
    assert isinstance(scored, type(bare))
    assert list(scored.state_dict()) == list(bare.state_dict())
    expected = as_dicts([inference_detector(bare, project / "12.png")])
    for model in (scored, wrap_with_ood(bare, project / "flow.safetensors")):
        assert_same_predictions(as_dicts([inference_detector(model, project / "12.png")]), expected)


def test_the_config_entry_works_through_det_inferencer(project):
    inferencer = DetInferencer(str(project / "ood.py"), str(project / "weights.pth"), "cpu", show_progress=False)
    [sample] = inferencer(str(project / "12.png"), return_datasamples=True)["predictions"]
    expected = inference_detector(load(project, "ood.py"), project / "12.png").pred_instances
    assert all(torch.equal(sample.pred_instances[name], expected[name]) for name in FIELDS)


def test_runner_reports_open_set_figures_beside_an_unchanged_map(project):
    bare, scored = (Runner.from_cfg(Config.fromfile(project / name)).test() for name in ("base.py", "ood.py"))
    assert bare["coco/bbox_mAP"] > 0
    assert {key: scored[key] for key in bare} == bare
    expected = evaluate(extract(load(project, "base.py"), project / "test.json"), project / "flow.safetensors")
    assert scored["ood/unknown_boxes"] == expected.counts["unknown"] > 0
    figures = {f"ood/{name}": figure.mean for name, figure in expected["flow"].figures.items()}
    assert {"ood/unknown_flagged", "ood/a_ose", "ood/wilderness_impact", "ood/objects_flagged"} < figures.keys()
    assert {name: scored[name] for name in figures} == pytest.approx(figures)


def test_a_data_loader_gives_the_fit_that_its_file_does(project):
    model, config = load(project, "base.py"), Config.fromfile(project / "base.py")
    heads = [
        fit_ood(model, data)
        for data in (config, Runner.build_dataloader(config.train_dataloader), load_dataset(project / "train.json"))
    ]
    assert heads[0].info.boxes_per_class == heads[1].info.boxes_per_class == heads[2].info.boxes_per_class
    assert torch.equal(heads[0].score.calibration.knots, heads[2].score.calibration.knots)


def test_other_weights_are_refused_even_when_loaded_later(project):
    model = load(project, "ood.py")
    inference_detector(model, project / "12.png")
    model.load_state_dict(RETINANET.build().state_dict())
    with pytest.raises(OODError, match="another detector"):
        inference_detector(model, project / "12.png")


def test_the_encoder_sees_the_photo_again():
    for case in (RETINANET, CASES[8]):  # one normalises and turns BGR into RGB; YOLOX does neither
        [found] = adapter_for(case.build()).detect([IMAGES[0].point([0] * 256 + [51] * 256 + [255] * 256)], [], 0)
        np.testing.assert_allclose(found.picture()[:, 5, 5], [0, 0.2, 1], atol=1e-5)


def test_a_users_own_head_works():
    @MODELS.register_module(force=True)
    class TemperedHead(RetinaHead):
        def forward_single(self, x):
            logits, boxes = super().forward_single(x)
            return logits / 2, boxes

    config = small_config(RETINANET.name)
    config.model.bbox_head.type = "TemperedHead"
    [found], views = detect(RETINANET.enliven(initialised(config)), IMAGES[:1])
    torch.testing.assert_close((views["logits"] / 2).sigmoid()[range(len(found)), found.labels], found.scores)


def test_soft_nms_and_test_time_augmentation_are_refused_by_name():
    with pytest.raises(OODError, match="Soft-NMS"):
        adapter_for(initialised(small_config("faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py")))
    model = RETINANET.build()
    with pytest.raises(OODError, match="Test-time augmentation"):
        adapter_for(DetTTAModel(module=model, tta_cfg={}))
    wrapped = wrap_with_ood(model, head_like(detect(model, IMAGES)[1]))
    model.bbox_head.test_cfg.nms = {"type": "soft_nms", "iou_threshold": 0.5}
    with pytest.raises(OODError, match="Soft-NMS"):
        RETINANET.predict(wrapped, IMAGES)


def test_a_scope_of_its_own_and_padding_on_all_sides_as_in_mmyolo():
    transforms = Registry("transform", parent=TRANSFORMS, scope="centring")

    @transforms.register_module()
    class Centre:
        def __call__(self, results):
            results["img"] = np.pad(results["img"], ((32, 32), (64, 0), (0, 0)))
            return results | {"pad_param": np.array([32, 32, 64, 0]), "scale_factor": (1.0, 1.0)}

    @MODELS.register_module(force=True)
    class CentredHead(RetinaHead):
        def _bbox_post_process(self, results, *args, **kwargs):
            results.bboxes = results.bboxes - torch.tensor([64, 32, 64, 32])
            return super()._bbox_post_process(results, *args, **kwargs)

    config = small_config(RETINANET.name)
    config.model.bbox_head.type = "CentredHead"
    model = RETINANET.enliven(initialised(config))
    keys = ("img_shape", "ori_shape", "scale_factor", "pad_param")
    steps = [PIPELINE[0], {"type": "Centre"}, {"type": "mmdet.PackDetInputs", "meta_keys": keys}]
    model.cfg.default_scope, model.cfg.test_dataloader.dataset.pipeline = "centring", steps
    [found], _ = detect(model, IMAGES[:1])
    torch.testing.assert_close(found.in_input, found.boxes + torch.tensor([64, 32, 64, 32]))


@pytest.mark.parametrize(("colours", "depth"), [("grayscale", np.uint8), ("unchanged", np.uint16)])
def test_images_are_read_as_the_configs_loader_reads_them(colours, depth, tmp_path):
    config = small_config(RETINANET.name)
    config.model.backbone.in_channels = 1
    config.model.data_preprocessor.update(mean=[100], std=[50], bgr_to_rgb=False)
    config.test_dataloader.dataset.pipeline = [
        {**PIPELINE[0], "color_type": colours, "to_float32": True},
        *PIPELINE[1:],
    ]
    model = initialised(config)
    fromarray(np.array(IMAGES[0].convert("L"), depth) * (1 if depth == np.uint8 else 201)).save(tmp_path / "a.png")
    in_use = network_input(lambda: inference_detector(model, str(tmp_path / "a.png")))
    assert torch.equal(network_input(lambda: extract(model, tmp_path, altered_images=0)), in_use)


def test_returned_views_follow_the_instances():
    model = RETINANET.build()
    wrapped = copy.deepcopy(wrap_with_ood(model, head_like(detect(model, IMAGES)[1]), return_views=["logits"]))
    kept = inference_detector(wrapped, np.array(IMAGES[0])).pred_instances[[3, 1]].cpu()
    torch.testing.assert_close(kept.ood_views["logits"].sigmoid()[[0, 1], kept.labels], kept.scores)
