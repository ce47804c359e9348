"""How well scores separate correct from unknown detections: metrics and baselines."""
