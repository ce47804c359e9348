"""`python -m detector_ood`, which is also how `torchrun -m` starts the command."""

from detector_ood.cli.main import main

main()
