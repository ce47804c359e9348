"""A detector and a head, joined: the detector's own output, plus three fields a box."""
