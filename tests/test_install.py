import subprocess
import sys
from importlib.metadata import requires

from tests.support import ROOT


def test_few_packages_are_required_and_no_build_of_onnx_runtime():
    for_users = [each for each in requires("detector-ood") if '"test"' not in each and '"dev"' not in each]
    assert len([each for each in for_users if "extra ==" not in each]) <= 12
    assert not [each for each in for_users if "onnxruntime" in each]


def test_fitting_wrapping_and_evaluating_need_no_extra(toy_data):
    program = f"""
import sys
sys.modules.update(dict.fromkeys("onnx onnxruntime sklearn scipy matplotlib transformers".split()))
import torch
from detector_ood import OODError, evaluate, extract, fit_ood, wrap_with_ood
from tests.support import CLASSES, toy_detector

detector, data = toy_detector(), {str(toy_data)!r}
head = fit_ood(detector, data, class_names=CLASSES)
assert "is_ood" in wrap_with_ood(detector, head)([torch.rand(3, 64, 64)])[0]
print(evaluate(extract(detector, data, split="test", class_names=CLASSES), head))
try:
    head.export_onnx("never.onnx")
except OODError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)
    assert "pip install" in done.stdout, done.stderr
