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
from detector_ood.core.names import names_by_label


def load_detector(spec: str, device: str | None = None) -> tuple[Any, Sequence[str] | None]:
    """A detector, and the class names that its file lists in `CLASSES`, if any.

    `spec` is a Hugging Face name or folder, Ultralytics' `best.pt`, `file.py:function`, or an MMDetection
    `config.py:checkpoint.pth`.
    """
    file, separator, rest = spec.partition(".py:")
    path, names = Path(f"{file}.py"), None
    if not separator:
        if spec.endswith((".py", ".pth")):
            raise OODError(f"Write a function that loads and returns {spec!r}, and name it as `file.py:function`.")
        detector = _ultralytics(spec) if spec.endswith(".pt") else from_hub("AutoModelForObjectDetection", spec)
    elif not path.is_file():
        raise OODError(f"{path} does not exist. Name the detector as `file.py:function`.")
    elif rest.isidentifier():
        sys.path.insert(0, str(path.resolve().parent))  # as when the file is run, it may import its neighbours
        content = runpy.run_path(str(path))
        if not callable(content.get(rest)):
            raise OODError(f"{path} has no function {rest!r}. It should take no arguments and return the detector.")
        detector, names = content[rest](), names_by_label(content.get("CLASSES"))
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


def _ultralytics(path: str) -> Any:
    if not Path(path).is_file():  # Ultralytics would download a namesake
        raise OODError(
            f"The weights {path} do not exist. Check the path, or name a `file.py:function` that loads them."
        )
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")  # or it would install whatever package the file names
    loader = require("ultralytics").YOLO
    try:
        return loader(path)
    except Exception as error:
        raise OODError(
            f"Ultralytics cannot open {path} ({str(error).strip().partition(chr(10))[0][:200]}). For another "
            "framework's weights, write a function that loads them, and name it as `file.py:function`."
        ) from error
