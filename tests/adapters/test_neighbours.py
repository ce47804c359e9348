"""Libraries that are used around a detector: supervision and SAHI."""

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from detector_ood import OODError, extract, to_supervision, wrap_with_ood
from detector_ood.testing.case import IMAGES, picture
from detector_ood.testing.contract import detect, head_like
from tests.adapters.test_ultralytics import Ultralytics
from tests.support import CLASSES, framework

sv, sahi = framework("supervision"), framework("sahi")


@pytest.fixture(scope="module")
def yolo():
    torch.manual_seed(0)
    return Ultralytics("yolo11n").build()


def test_supervision_gets_the_fields_and_filters_by_them(yolo, detector):
    for model, image in ((yolo, IMAGES[0]), (detector, to_tensor(IMAGES[0]))):
        [result] = wrap_with_ood(model, head_like(detect(model, IMAGES)[1]), return_views=["logits"])([image])
        p_values = (result["ood_p_value"] if isinstance(result, dict) else result.ood_p_value).numpy()
        detections = to_supervision(result)
        np.testing.assert_array_equal(detections[[4, 1]]["ood_p_value"], p_values[[4, 1]])
        assert len(detections[[4, 1]]["ood_views.logits"]) == 2
        with pytest.raises(OODError, match="wrapped model"):
            to_supervision(model([image])[0])


def test_a_data_set_of_supervision_gives_the_records_of_its_files(detector, toy_data):
    folder = toy_data.parent
    data = sv.DetectionDataset.from_yolo(str(folder / "test/images"), str(folder / "test/labels"), str(toy_data))
    ours, theirs = (extract(detector, each, class_names=CLASSES) for each in (data, [*map(str, data.image_paths)]))
    assert torch.equal(ours.views["backbone"], theirs.views["backbone"])
    assert ours.counts() == extract(detector, toy_data, split="test", class_names=CLASSES).counts()


@pytest.mark.parametrize("kind", ["ultralytics", "torchvision"])
def test_a_merged_box_of_sahi_has_the_fields_of_its_strongest_part(yolo, detector, kind):
    model, image = {"ultralytics": yolo, "torchvision": detector}[kind], picture(3, (256, 128))
    names = {"category_mapping": dict(zip("012", CLASSES, strict=True))} if kind == "torchvision" else {}
    bare = sahi.AutoDetectionModel.from_pretrained(kind, model=model, device="cpu", confidence_threshold=0.3, **names)
    wrapped = wrap_with_ood(bare, head_like(detect(model, IMAGES)[1]), return_views=["logits"])
    options = {"slice_height": 128, "slice_width": 128, "verbose": 0}
    ours = wrapped.get_sliced_prediction(image, **options).object_prediction_list
    theirs = framework("sahi.predict").get_sliced_prediction(image, bare, **options).object_prediction_list
    assert [(each.bbox, each.score.value) for each in ours] == [(each.bbox, each.score.value) for each in theirs] != []
    for each in ours:
        logits = torch.tensor(each.ood_views["logits"])
        confidences = logits.softmax(0) if kind == "torchvision" else logits.sigmoid()
        assert confidences[each.category.id].item() == pytest.approx(each.score.value, abs=1e-6)
        assert each.is_ood == (each.ood_p_value <= 0.05)
