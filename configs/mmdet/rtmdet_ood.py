_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"

model = dict(
    type="detector_ood_adapters.mmdet.with_ood",
    detector=_base_.model.type,
    flow="flow.safetensors",
    false_alarm_rate=0.01,
)
