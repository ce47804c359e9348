"""How well scores separate correct from unknown detections: the flows, the baselines, and the paper's experiments."""
