"""Recipes and example configs. Installed as `detector_ood_configs`, so that named recipes work from a wheel."""
