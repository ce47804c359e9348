"""What takes more than one frame to tell: a verdict for each track, and whether the camera has drifted."""
