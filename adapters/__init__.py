"""One module for each detector framework. Each is imported only when one of its detectors is met."""
