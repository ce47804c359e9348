"""For every box of an object detector: has the detector seen such a thing before?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detector_ood.api.discover import discover
    from detector_ood.api.evaluate import evaluate
    from detector_ood.api.extract import extract
    from detector_ood.api.fit import fit_ood
    from detector_ood.api.head import OODHead
    from detector_ood.api.supervision import to_supervision
    from detector_ood.api.wrap import wrap_with_ood
    from detector_ood.core.errors import OODError
    from detector_ood.data import load_dataset
    from detector_ood.records.records import Records
    from detector_ood.stream.tracks import Tracks

__all__ = [
    "OODError",
    "OODHead",
    "Records",
    "Tracks",
    "discover",
    "evaluate",
    "extract",
    "fit_ood",
    "load_dataset",
    "to_supervision",
    "wrap_with_ood",
]

# Names load on first use, so that `detector-ood --help` does not wait for torch.
_MODULES = {
    "OODError": "core.errors",
    "OODHead": "api.head",
    "Records": "records.records",
    "Tracks": "stream.tracks",
    "discover": "api.discover",
    "evaluate": "api.evaluate",
    "extract": "api.extract",
    "fit_ood": "api.fit",
    "load_dataset": "data",
    "to_supervision": "api.supervision",
    "wrap_with_ood": "api.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
