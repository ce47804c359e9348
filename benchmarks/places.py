"""Where the benchmarks read and write."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
RUNS = ROOT / "runs"
AQUARIUM = SHARED / "data/aquarium/openset.yaml"
