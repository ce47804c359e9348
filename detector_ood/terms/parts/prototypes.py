"""Terms that compare a box with stored familiar ones."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.core.boxes import even_sample
from detector_ood.core.views import view
from detector_ood.terms.parts.term import Familiar, Term

MAX_PROTOTYPES = 3072  # with the subspace's rank, this bounds a checkpoint's size whatever the number of boxes
_FEW = 96
_FAR = 1e6


class PrototypeTerm(Term):
    """Finds the highest `query . weights + bias` among the prototypes of a box's class.

    A class without any gets an even sample of all.
    """

    prototypes: Tensor  # (M, R)
    owners: Tensor  # (M,) their classes
    variances: Tensor  # (R + 1,)
    shares: Tensor  # (C + 1,)
    scale: Tensor
    off_scale: Tensor
    weights: Tensor
    biases: Tensor

    def weights_and_bias(self, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        """For prototypes in the scaled coordinates that queries have too."""
        raise NotImplementedError

    def fit(self, familiar: Familiar) -> None:
        classes, inside = familiar.reading.classes, familiar.reading.inside
        chosen = torch.from_numpy(even_sample(classes.numpy(), MAX_PROTOTYPES, familiar.setting.seed))
        self.keep(
            prototypes=inside[chosen].half() if view(self.view).by_direction else inside[chosen],
            owners=classes[chosen],
            variances=familiar.spread.soft_variances,
            shares=familiar.spread.shares,
        )

    def prepare(self) -> None:
        scale, owners = self.variances[:-1].rsqrt(), self.owners
        weights, bias = self.weights_and_bias(self.prototypes.float() * scale)
        slots = torch.arange(int(owners.bincount().max()))
        of_any_class = owners.argsort(stable=True)[slots * len(owners) // len(slots)]
        by_class = ((owners == index).nonzero()[:, 0] for index in range(len(self.shares)))
        table = torch.stack([own[slots % len(own)] if len(own) else of_any_class for own in by_class])
        self.cache(scale=scale, off_scale=1 / self.variances[-1])
        if len(slots) <= _FEW:  # fetching each box's own is then quicker than reading all
            self.cache(weights=weights[table], biases=bias[table])
        else:
            self.cache(weights=weights, biases=(bias - _FAR).repeat(len(table), 1).scatter(1, table, bias[table]))

    def best_match(self, query: Tensor, classes: Tensor) -> Tensor:
        if self.weights.dim() == 3:
            products = (self.weights.index_select(0, classes) @ query[:, :, None])[:, :, 0]
        else:
            products = linear(query, self.weights)
        return (products + self.biases.index_select(0, classes)).amax(1)
