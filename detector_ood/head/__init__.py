"""From a box's views to its three fields: densities, calibration, the fast form and the checkpoint."""
