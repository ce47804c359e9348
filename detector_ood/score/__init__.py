"""Views in, scores out: the sum of the terms, its calibration, and the checkpoint. It knows tensors only."""
