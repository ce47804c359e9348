#!/usr/bin/env python3
"""`detector-ood split`. Run it with --help."""

import sys

from detector_ood.cli.main import main

main(["split", *sys.argv[1:]])
