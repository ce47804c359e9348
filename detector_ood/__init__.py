"""For every box of an object detector: has the detector seen such a thing before?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detector_ood.data import load_dataset
    from detector_ood.errors import OODError
    from detector_ood.evaluation.evaluate import evaluate
    from detector_ood.fitting.detector import fit_ood
    from detector_ood.head.head import OODHead
    from detector_ood.records.extract import extract
    from detector_ood.records.records import Records
    from detector_ood.wrapping.wrap import wrap_with_ood

__all__ = ["OODError", "OODHead", "Records", "evaluate", "extract", "fit_ood", "load_dataset", "wrap_with_ood"]

# Names load on first use, so that `detector-ood --help` does not wait for torch.
_MODULES = {
    "OODError": "errors",
    "OODHead": "head.head",
    "Records": "records.records",
    "evaluate": "evaluation.evaluate",
    "extract": "records.extract",
    "fit_ood": "fitting.detector",
    "load_dataset": "data",
    "wrap_with_ood": "wrapping.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
