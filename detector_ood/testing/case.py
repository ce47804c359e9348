"""What the contract test needs to know of a model. None of it comes from an adapter."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling, fromarray
from torch import Tensor, nn

Predictions = list[dict[str, Tensor]]


def picture(seed: int, size: tuple[int, int] = (96, 64)) -> Image:
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return fromarray(coarse).resize(size, Resampling.BICUBIC)


IMAGES = [picture(1, (160, 128)), picture(2, (104, 144))]


class Case:
    """Write `build`, `predict` and `layers`. The model needs at least two classes, and boxes on `IMAGES`."""

    background: int | None = None  # its column among the logits
    first_class = 0  # the column of label 0
    reproduces_confidence = True  # False where centre-ness or objectness also enters the score
    always_has_boxes = False  # a query or a top-k slot is a box, however weak
    width = 3  # the logits of one candidate

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def build(self) -> Any:
        """The detector, in evaluation mode."""
        raise NotImplementedError

    def adapter(self, model: Any) -> Any:
        """What `wrap_with_ood` is given. Return your adapter here if no entry point finds it."""
        return model

    def predict(self, model: Any, images: Sequence[Image]) -> Predictions:
        """One dict an image: boxes, scores and labels, and the three fields if `model` is wrapped."""
        raise NotImplementedError

    def layers(self, model: Any) -> list[Any]:
        """The layers whose outputs are the class logits."""
        raise NotImplementedError

    def confidence(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.background is None else logits.softmax(-1)

    def enliven(self, model: Any, run: Callable[[], object] | None = None) -> Any:
        """Random weights give constant or exploding outputs, so set the norms' statistics and the logits' spread."""
        run = run or (lambda: self.predict(model, IMAGES))
        norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]

        def settle(norm: Any, args: tuple[Tensor, ...]) -> None:
            norm.running_mean.copy_(args[0].mean((0, 2, 3)))
            norm.running_var.copy_(args[0].var((0, 2, 3), correction=0) + 0.1 * args[0].square().mean())

        def spread(layer: Any, args: tuple[Tensor, ...]) -> None:
            if layer in waiting:
                waiting.remove(layer)
                layer.bias.zero_()
                layer.weight.div_(layer.forward(args[0]).square().mean().sqrt().clamp(min=1e-12))

        waiting = set(self.layers(model))
        with torch.no_grad(), ExitStack() as stack:
            for layer in self.layers(model):
                nn.init.normal_(layer.weight)
                stack.enter_context(layer.register_forward_pre_hook(spread))
            for norm in norms:
                stack.enter_context(norm.register_forward_pre_hook(settle))
            run()
        return model

    def shift(self, model: Any, column: int, amount: float) -> None:
        """Add to one logit of every candidate."""
        for layer in set(self.layers(model)):
            layer.bias.data.view(-1, self.width)[:, column] += amount

    def silence(self, model: Any) -> None:
        for column in range(self.width):
            self.shift(model, column, 1e6 if column == self.background else -1e6)

    def box_of(self, model: Any, image: Image, views: Mapping[str, Tensor], label: int) -> Tensor:
        """The oracle: silence every candidate but the one with these views, and see which box the bare model gives."""
        matches = []

        def only_that_one(layer: Any, args: tuple[Tensor, ...], logits: Tensor) -> None:
            dense = logits.dim() == 4 and isinstance(layer, nn.Conv2d)
            rows = logits.unflatten(1, (-1, self.width)).movedim(2, -1) if dense else logits
            if dense:
                features = args[0].movedim(1, -1)
                own = (rows == views["logits"]).all(-1) & (features == views["head"][: features.shape[-1]]).all(-1)[
                    :, None
                ]
            else:
                own = (args[0] == views["head"]).all(-1)
            matches.append(int(own.sum()))
            rows.fill_(-1e4)
            if self.background is not None:
                rows[..., self.background] = 0
            rows[..., self.first_class + label][own] = 1e5

        with ExitStack() as stack:
            for layer in set(self.layers(model)):
                stack.enter_context(layer.register_forward_hook(only_that_one))
            [found] = self.predict(model, [image])
        assert sum(matches) == 1
        best = found["scores"].argmax()
        assert found["labels"][best] == label
        return found["boxes"][best]

    def copy(self, model: Any) -> Any:
        return copy.deepcopy(model)

    def network(self, model: Any) -> Any:
        """What users save."""
        return model
