"""Faster R-CNN as one graph, for one image at a time, as in torchvision's own export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, clip_boxes_to_image, remove_small_boxes

from detector_ood.capture import Capture
from detector_ood.capture.graph import Kept, size_of


def find_with_rcnn(model: Any, capture: Callable[[], Capture], pixels: Tensor) -> Kept:
    (images, _), heads = model.transform([pixels]), model.roi_heads
    with (taps := capture()).recording(trace=False):
        features = model.backbone(images.tensors)
    taps.read_stages([int(side) for side in images.tensors.shape[-2:]])
    features = {"0": features} if isinstance(features, Tensor) else features
    proposals, _ = model.rpn(images, features)
    vectors = heads.box_head(heads.box_roi_pool(features, proposals, images.image_sizes))
    logits, offsets = heads.box_predictor(vectors)

    [resized] = images.image_sizes
    boxes, scores = clip_boxes_to_image(heads.box_coder.decode(offsets, proposals), resized), logits.softmax(-1)
    rows, labels = (scores[:, 1:] > heads.score_thresh).nonzero().unbind(1)
    labels = labels + 1
    boxes, scores = boxes[rows, labels], scores[rows, labels]
    kept = remove_small_boxes(boxes, min_size=0.01)
    kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], heads.nms_thresh)[: heads.detections_per_img]]
    boxes, rows, labels = boxes[kept], rows[kept], labels[kept]

    ratios = size_of(pixels) / torch.stack(
        [torch.as_tensor(side) if isinstance(side, int) else side for side in resized]
    )
    views = {"logits": logits[rows], "head": vectors.flatten(1)[rows]}
    columns = boxes * ratios[[1, 0, 1, 0]], scores[kept], labels, torch.zeros_like(labels)
    return Kept(*columns, views, taps.tapped, boxes, size_of(images.tensors))
