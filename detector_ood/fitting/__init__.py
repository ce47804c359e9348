"""From familiar boxes to a calibrated head."""
