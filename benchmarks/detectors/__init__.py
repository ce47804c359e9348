"""Small detectors that train on a CPU in minutes. Their weights go to `runs/`, which is not committed."""
