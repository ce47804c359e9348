"""Labelled images from COCO JSON, Pascal VOC and YOLO exports, and plain folders of photos."""

from detector_ood.data.dataset import Dataset, Sample
from detector_ood.data.images import read_image
from detector_ood.data.load import load_dataset

__all__ = ["Dataset", "Sample", "load_dataset", "read_image"]
