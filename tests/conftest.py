import os
import runpy

import pytest
import torch
from hypothesis import settings

from tests.support import AQUARIUM, shared_folder, toy_detector, write_toy_data

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("YOLO_OFFLINE", "true")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    return shared_folder()


@pytest.fixture(scope="session")
def aquarium(shared):
    """The trained aquarium detector, its class names and its data."""
    content = runpy.run_path(str(shared / "detectors/aquarium_frcnn.py"))
    return content["build"](), content["CLASSES"], AQUARIUM


@pytest.fixture
def detector():
    return toy_detector()


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A YOLO `data.yaml` for the toy detector. Its `test` split also has objects of an unknown class."""
    return write_toy_data(tmp_path_factory.mktemp("toy"))
