#!/usr/bin/env python3
"""`detector-ood tsne`. Run it with --help."""

import sys

from detector_ood.cli.main import main

main(["tsne", *sys.argv[1:]])
