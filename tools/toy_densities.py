#!/usr/bin/env python3
"""`detector-ood toy`. Run it with --help."""

import sys

from detector_ood.cli.main import main

main(["toy", *sys.argv[1:]])
