"""What one view says about a box: a few terms, each higher for a more familiar box."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.flows import Flow
from detector_ood.flows.fold import fold

Terms = Callable[[Tensor, Tensor], list[Tensor]]
_TINY = 1e-6
_FAR = 1e6
_FEW_PROTOTYPES = 96


def prepared(view: str, x: Tensor) -> Tensor:
    """Features count by their direction alone; logits also by their size."""
    return x if view == "logits" else x / ((x * x).sum(1, keepdim=True) + 1e-12).sqrt()


@dataclass(frozen=True)
class ViewModel:
    """Familiar boxes in one view, in a subspace of R dimensions whose axes are uncorrelated within a class.

    Tensors, for D inputs, C classes and M prototypes:
        centre (D,), axes (R, D)  the subspace
        variances (R + 1,)        within a class, along each axis and then off the subspace; shrunk towards their mean
        soft_variances (R + 1,)   shrunk much further: the metric for neighbours
        means (C + 1, R)          the last, the overall mean, serves labels that the fit did not cover
        between (min(C, R), R)    the directions in which the classes differ
        prototypes (M, R), prototype_classes (M,)
    """

    tensors: Mapping[str, Tensor]
    flow: Flow | None = None

    def distances(self, view: str, x: Tensor) -> Tensor:
        """(N, C + 1) Mahalanobis distances to the class means, within the subspace."""
        stored, scale = self.tensors, self.tensors["variances"][:-1].rsqrt()
        inside = (prepared(view, x) - stored["centre"]) @ stored["axes"].float().T
        return torch.cdist(inside * scale, stored["means"] * scale)

    def compile(self, terms: Sequence[str]) -> Terms:
        """A function from (N, D) prepared views and (N,) class indices to one (N, 1) column a term."""
        stored = {name: each.float().contiguous() for name, each in self.tensors.items()}
        axes, shift = stored["axes"], -(stored["axes"].double() @ stored["centre"].double()).float()
        makers = {"gaussian": _gaussian, "contrast": _contrast, "neighbour": _neighbour, "direction": _direction}
        functions = [_flow(stored, self.flow) if term == "flow" else makers[term](stored) for term in terms]

        def columns(x: Tensor, classes: Tensor) -> list[Tensor]:
            inside, centred = linear(x, axes, shift), x - stored["centre"]
            outside = (_squares(centred) - _squares(inside)).relu() * float(len(axes) < axes.shape[1])
            return [function(inside, outside, classes) for function in functions]

        return columns


_Term = Callable[[Tensor, Tensor, Tensor], Tensor]


def _squares(x: Tensor) -> Tensor:
    return (x * x).sum(1, keepdim=True)


def _gaussian(stored: Mapping[str, Tensor]) -> _Term:
    """Minus the log of the squared Mahalanobis distance to the mean of the box's own class."""
    scale, off_scale = stored["variances"][:-1].rsqrt(), 1 / stored["variances"][-1]

    def term(inside: Tensor, outside: Tensor, classes: Tensor) -> Tensor:
        offset = (inside - torch.index_select(stored["means"], 0, classes)) * scale
        return (_squares(offset) + outside * off_scale + _TINY).log() * -1

    return term


def _contrast(stored: Mapping[str, Tensor]) -> _Term:
    """How much likelier the box is under its class than under all classes together (relative Mahalanobis)."""
    pulls = stored["means"] / stored["variances"][:-1]
    lengths = (pulls * stored["means"]).sum(1, keepdim=True)

    def term(inside: Tensor, outside: Tensor, classes: Tensor) -> Tensor:
        towards = (inside * torch.index_select(pulls, 0, classes)).sum(1, keepdim=True) * 2
        return (towards - torch.index_select(lengths, 0, classes) - _squares(linear(inside, stored["between"]))).asinh()

    return term


def _best_match(stored: Mapping[str, Tensor], weights: Tensor, bias: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The highest `query . weights + bias` among the prototypes of the box's class.

    A class without any gets an even sample of all.
    """
    owners = stored["prototype_classes"].long()
    slots, members = torch.arange(int(owners.bincount().max())), []
    for index in range(len(stored["means"])):
        own = (owners == index).nonzero()[:, 0]
        members.append(
            own[slots % len(own)] if len(own) else owners.argsort(stable=True)[slots * len(owners) // len(slots)]
        )
    table = torch.stack(members)
    if len(slots) <= _FEW_PROTOTYPES:  # fetching each box's own is then quicker than reading all
        own_weights, own_bias = weights[table], bias[table].unsqueeze(2)
        return lambda query, classes: (
            torch.index_select(own_weights, 0, classes) @ query.unsqueeze(2) + torch.index_select(own_bias, 0, classes)
        ).amax(1)
    biases = (bias - _FAR).repeat(len(table), 1).scatter(1, table, bias[table])
    return lambda query, classes: (linear(query, weights) + torch.index_select(biases, 0, classes)).amax(1, True)


def _neighbour(stored: Mapping[str, Tensor]) -> _Term:
    """Minus the log of the squared distance to the nearest prototype."""
    scale, off_scale = stored["soft_variances"][:-1].rsqrt(), 1 / stored["soft_variances"][-1]
    bank = stored["prototypes"] * scale
    best = _best_match(stored, 2 * bank, -bank.square().sum(1))

    def term(inside: Tensor, outside: Tensor, classes: Tensor) -> Tensor:
        query = inside * scale
        return ((_squares(query) - best(query, classes)).relu() + outside * off_scale + 1e-3).log() * -1

    return term


def _direction(stored: Mapping[str, Tensor]) -> _Term:
    """The highest cosine to a prototype, seen from the overall mean."""
    scale, off_scale = stored["soft_variances"][:-1].rsqrt(), 1 / stored["soft_variances"][-1]
    bank = torch.nn.functional.normalize(stored["prototypes"] * scale)
    best = _best_match(stored, bank, torch.zeros(len(bank)))

    def term(inside: Tensor, outside: Tensor, classes: Tensor) -> Tensor:
        query = inside * scale
        return best(query / (_squares(query) + outside * off_scale + _TINY).sqrt(), classes)

    return term


def _flow(stored: Mapping[str, Tensor], flow: Flow | None) -> _Term:
    """As `gaussian`, with the paper's Eq. 7 in place of the normal density along the leading axes.

    An untrained flow is a normal density, so one that would overfit, and stops early, falls back on that.
    """
    if flow is None:
        raise ValueError("the term 'flow' has no flow")
    scale, off_scale = stored["variances"][:-1].rsqrt(), 1 / stored["variances"][-1]
    score, peak = fold(flow), math.log(flow.classes) - flow.size / 2 * math.log(2 * math.pi)
    leading = torch.eye(len(scale))[-flow.size :]

    def term(inside: Tensor, outside: Tensor, classes: Tensor) -> Tensor:
        offset = (inside - torch.index_select(stored["means"], 0, classes)) * scale
        modelled = linear(offset, leading)
        distance = (
            (score(modelled).unsqueeze(1) - peak) * -2 + _squares(offset) - _squares(modelled) + outside * off_scale
        )
        return (distance * (4 / len(stored["centre"]))).asinh() * -1  # as the log, but defined below zero

    return term
