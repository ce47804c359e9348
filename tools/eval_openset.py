#!/usr/bin/env python3
"""`detector-ood eval`. Run it with --help."""

import sys

from detector_ood.cli.main import main

main(["eval", *sys.argv[1:]])
