"""Defaults that the command's help shows, and that therefore must not wait for torch."""

DEFAULT_RATE = 0.05
MIN_CONFIDENCE = 0.2  # weaker boxes are neither fitted on nor judged
ALTERED_IMAGES = 300
