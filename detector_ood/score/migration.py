"""Checkpoints of earlier formats, in today's."""

from collections.abc import Mapping

import msgspec
import torch
from torch import Tensor

from detector_ood.score.info import HeadInfo

_PROTOTYPES = {"prototypes": "prototypes", "owners": "prototype_classes", "variances": "soft_variances"}
_MEANS = {"means": "means", "variances": "variances"}
# Each term's tensors, and the names that format 1 had for them in its view.
_TERM_TENSORS = {
    "likelihood": {},
    "gaussian": _MEANS,
    "flow": _MEANS,
    "contrast": _MEANS | {"between": "between"},
    "neighbour": _PROTOTYPES,
    "direction": _PROTOTYPES,
}


class _Layout1(msgspec.Struct):
    terms: dict[str, list[str]]
    flow_shapes: dict[str, tuple[int, int]]


def from_format_1(
    info: HeadInfo, layout_text: str, old: Mapping[str, Tensor]
) -> tuple[dict[str, list[str]], dict[str, Tensor]]:
    """The terms by view, and the state of the `Score`. Format 1 kept tensors by view, not by term."""

    def moved(source: str, target: str) -> dict[str, Tensor]:
        return {target + key.removeprefix(source): each for key, each in old.items() if key.startswith(source)}

    layout = msgspec.json.decode(layout_text, type=_Layout1)
    terms = layout.terms or {info.recipe.view: ["likelihood"]}
    state = moved("calibration/", "calibration.") | moved("standardiser/", "sum.standardiser.")
    covered = torch.tensor([*info.boxes_per_class, 0]) > 0
    state["sum.classes"] = old.get("classes", torch.where(covered, covered.cumsum(0) - 1, covered.sum()))
    state["sum.weights"] = old.get("weights", torch.ones(1))
    for index, (view, names) in enumerate(terms.items()):
        own = moved(f"views/{view}/", "")
        state |= {f"sum.views.{index}.subspace.{key}": own[key] for key in ("centre", "axes") if own}
        for name in names:
            prefix = f"sum.views.{index}.terms.{name}."
            state |= {prefix + new: own[key] for new, key in _TERM_TENSORS[name].items()}
            if name in ("flow", "likelihood"):
                state |= moved(f"flows/{view}/", f"{prefix}flow.")
                state[f"{prefix}flow_shape"] = torch.tensor(layout.flow_shapes[view])
            elif name in ("neighbour", "direction"):
                counts = own["prototype_classes"].bincount(minlength=len(own["means"]))
                state[f"{prefix}shares"] = counts / counts.sum()
    return terms, state
