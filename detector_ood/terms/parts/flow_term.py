"""Terms that hold a normalizing flow."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from detector_ood.core.boxes import folds_by_image
from detector_ood.flows import Flow, fit_flow
from detector_ood.flows.fold import FoldedFlow
from detector_ood.terms.parts.term import Familiar, Term


class FlowTerm(Term):
    flow: Flow
    flow_shape: Tensor  # its dimensions and classes

    def fit_flow(self, points: Tensor, familiar: Familiar, **tensors: Tensor) -> None:
        """Fit on one point a familiar box, stopping early by a seventh of their images, and keep `tensors` too."""
        held = folds_by_image(familiar.boxes, 7, familiar.setting.seed) == 0
        present, labels = familiar.reading.classes.unique(return_inverse=True)
        train, check, recipe = (points[~held], labels[~held]), (points[held], labels[held]), self.recipe
        title = f"Fitting {self.view}"
        self.flow = fit_flow(train, check, len(present), recipe.flow, recipe.training, familiar.setting.seed, title)
        self.keep(flow_shape=torch.tensor([self.flow.size, self.flow.classes]), **tensors)

    def prepare(self) -> None:
        self.folded = None if self.flow.spec.architecture == "nsf" else FoldedFlow(self.flow)

    def log_likelihood(self, points: Tensor) -> Tensor:
        """`log sum_y p(z|y) + log|det J|`"""
        if self.folded is not None:
            return self.folded(points)
        return self.flow.score(points) if len(points) else points.sum(1)  # normflows cannot reshape no rows

    def train(self, mode: bool = True) -> "FlowTerm":
        return super().train(False)  # in training mode, each call would move the base's normaliser

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (shape := state_dict.get(f"{prefix}flow_shape")) is not None:
            (size, classes), stored = shape.tolist(), sum(tensor.numel() for tensor in state_dict.values())
            if state_dict[f"{prefix}flow.whitening.matrix"].shape != (size, size) or classes > stored:
                raise ValueError("the flow's tensors do not have the stated sizes")
            with torch.random.fork_rng([]):  # layers draw initial values, which must not move the caller's state
                self.flow = Flow(size, classes, self.recipe.flow).eval().requires_grad_(False)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
