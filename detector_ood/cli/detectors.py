"""The detector that a command-line argument names."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.hub import from_hub
from detector_ood.core.errors import OODError, require


def load_detector(spec: str, device: str | None = None) -> tuple[Any, Sequence[str] | None]:
    """A detector, and the class names that its file lists in `CLASSES`, if any.

    `spec` is a Hugging Face name or folder, `file.py:function`, or an MMDetection `config.py:checkpoint.pth`.
    """
    file, separator, rest = spec.partition(".py:")
    path, names = Path(f"{file}.py"), None
    if not separator:
        if spec.endswith((".py", ".pt", ".pth")):
            raise OODError(f"Write a function that loads and returns {spec!r}, and name it as `file.py:function`.")
        detector = from_hub("AutoModelForObjectDetection", spec)
    elif not path.is_file():
        raise OODError(f"{path} does not exist. Name the detector as `file.py:function`.")
    elif rest.isidentifier():
        sys.path.insert(0, str(path.resolve().parent))  # as when the file is run, it may import its neighbours
        content = runpy.run_path(str(path))
        if not callable(content.get(rest)):
            raise OODError(f"{path} has no function {rest!r}. It should take no arguments and return the detector.")
        detector, names = content[rest](), content.get("CLASSES")
    else:
        detector = require("detector_ood_adapters.mmdet").from_config(path, rest)
    if device is None and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if device:
        try:
            adapter_for(detector).detector.to(device)
        except (RuntimeError, AssertionError) as error:
            raise OODError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    return detector, names
