"""Data in memory gives the records that its files do."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from detector_ood import OODError, extract, load_dataset
from detector_ood.testing.contract import network_input
from tests.support import CLASSES, toy_detector


class Items(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def as_xywh(target):
    boxes = tv_tensors.BoundingBoxes(box_convert(target["boxes"], "xyxy", "xywh"), format="XYWH", canvas_size=(64, 96))
    return target | {"boxes": boxes}


def pairs(images, targets):
    return list(zip(map(to_tensor, images), targets, strict=True))


UNLABELLED = {
    "pictures": lambda images: images,
    "arrays": lambda images: np.stack(images),
    "bytes": lambda images: map(pil_to_tensor, images),
    "a batch": lambda images: torch.stack(list(map(to_tensor, images))),
    "a loader": lambda images: DataLoader(list(map(to_tensor, images)), 3),
    "a loader of classes": lambda images: DataLoader(pairs(images, range(len(images))), 2),
}
LABELLED = {
    "a data set": lambda *both: Items(pairs(*both)),
    "the tutorial's loader": lambda *both: DataLoader(
        pairs(*both), 2, collate_fn=lambda each: tuple(zip(*each, strict=True))
    ),
    "a loader of lists": lambda *both: DataLoader(pairs(*both), 2, collate_fn=list),
    "a plain loader": lambda *both: DataLoader(pairs(*both)),
    "boxes that know their format": lambda images, targets: pairs(images, map(as_xywh, targets)),
}


@pytest.fixture(scope="module")
def files(toy_data):
    data = load_dataset(toy_data, "test")[:5]
    return data, extract(toy_detector(), data, class_names=CLASSES)


@pytest.mark.parametrize("form", UNLABELLED.values(), ids=UNLABELLED)
def test_images(detector, files, form):
    records = extract(detector, form([each.picture() for each in files[0]]), class_names=CLASSES)
    assert records.counts()["unlabelled"] == len(files[1])
    torch.testing.assert_close(records.views, files[1].views)


@pytest.mark.parametrize("form", LABELLED.values(), ids=LABELLED)
def test_images_with_targets(detector, files, form):
    labels = [torch.tensor([[*CLASSES, "newt"].index(name) for name in each.class_names]) for each in files[0]]
    targets = [{"boxes": torch.tensor(each.boxes), "labels": own} for each, own in zip(files[0], labels, strict=True)]
    records = extract(detector, form([each.picture() for each in files[0]], targets), class_names=CLASSES)
    assert records.counts()["unknown"] > 0
    np.testing.assert_array_equal(records.outcome, files[1].outcome)
    torch.testing.assert_close(records.twin_views, files[1].twin_views)


def test_a_tensor_reaches_torchvision_as_it_is(detector):
    pixels = torch.rand(3, 64, 96) - 0.5
    fitted = network_input(lambda: extract(detector, [pixels], class_names=CLASSES))
    assert torch.equal(fitted, network_input(lambda: detector([pixels])))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "no images"),
        ([(torch.rand(3, 8, 8), torch.ones(1, 5))], "comes with a Tensor"),
        ([(torch.rand(3, 8, 8), {"boxes": [[1, 1, 5, 5]], "labels": ["cat"]})], "are names"),
        ([{"pixel_values": torch.rand(3, 8, 8)}], "dict that is no image"),
        ([(torch.rand(3, 8, 8), {"bbox": []})], "needs `boxes` and `labels`"),
        ([(torch.rand(3, 8, 8), [{"bbox": []}])], "lists of COCO annotations"),
        ([(torch.rand(3, 8, 8), {"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [1]})], "look like shares"),
    ],
)
def test_what_is_no_data_is_named(detector, data, words):
    with pytest.raises(OODError, match=words):
        extract(detector, data, class_names=CLASSES)


@pytest.mark.parametrize(
    "names",
    [np.array(CLASSES), dict(enumerate(CLASSES)), {"2": "dog", "1": "cat"}, {"dog": 2, "cat": 1, "none": 0}],
    ids=str,
)
def test_class_names_in_any_container(detector, files, names):
    assert extract(detector, files[0][:1], class_names=names).detector.class_names[1:] == ["cat", "dog"]
