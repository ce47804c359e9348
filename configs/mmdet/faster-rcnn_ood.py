# Your own config goes here. Its weights load unchanged.
_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"

# The one entry that adds the three fields to `pred_instances`.
model = dict(type="detector_ood_adapters.mmdet.with_ood", detector=_base_.model.type, flow="flow.safetensors")

# Optional: open-set figures beside mAP. The annotations must include objects of classes that the detector lacks.
test_evaluator = [
    _base_.test_evaluator,
    dict(
        type="detector_ood_adapters.mmdet.OpenSetMetric",
        ann_file=_base_.test_evaluator.ann_file,
        flow="flow.safetensors",
    ),
]
