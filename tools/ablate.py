#!/usr/bin/env python3
"""`detector-ood ablate`. Run it with --help."""

import sys

from detector_ood.cli.main import main

main(["ablate", *sys.argv[1:]])
