"""A flow: invertible blocks over a base with one density a class."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector_ood.core.flow_spec import FlowSpec
from detector_ood.flows.bases import log_normal, make_base
from detector_ood.flows.blocks import Whitening, block


class Flow(nn.Module):
    """Densities `p(u|y)` over vectors of `size`, for labels `y` from 0 to `classes - 1`."""

    def __init__(self, size: int, classes: int, spec: FlowSpec) -> None:
        super().__init__()
        self.size, self.classes, self.spec = size, classes, spec
        self.base = make_base(size, classes, spec)
        self.blocks = nn.ModuleList(layer for index in range(spec.blocks) for layer in block(size, spec, index))
        self.whitening = Whitening(size)

    @property
    def layers(self) -> list:
        """From the data to the latent space."""
        return [self.whitening, *reversed(self.blocks)]

    def to_latent(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """`z = f(u)` as (N, D), and `log|det J|` as (N,)."""
        log_det = u.new_zeros(len(u))
        for layer in self.layers:
            u, step = layer.inverse(u)
            log_det = log_det + step
        return u, log_det

    def from_latent(self, z: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            z, _ = layer(z)
        return z

    def log_prob(self, u: Tensor) -> Tensor:
        """`log p(u|y)` as (N, K)."""
        z, log_det = self.to_latent(u)
        return self.base(z) + log_det[:, None]

    def score(self, u: Tensor) -> Tensor:
        """Eq. 7: `log sum_y p(z|y) + log|det J|`. Higher is more familiar."""
        return self.log_prob(u).logsumexp(1)

    def classify(self, u: Tensor) -> Tensor:
        """`p(y|u)` under a uniform prior, as (N, K)."""
        return self.log_prob(u).softmax(1)

    @torch.no_grad()
    def sample(self, labels: Tensor) -> Tensor:
        """One draw from `p(u|y)` for each label."""
        return self.from_latent(self.base.sample(labels * (self.spec.base in ("mog", "crsb"))))

    def loss(self, u: Tensor, labels: Tensor) -> Tensor:
        """The mean loss that the spec names, on inputs that already carry their noise."""
        z, log_det = self.to_latent(u)
        log_base, spec = self.base(z), self.spec
        if spec.loss == "cls":
            return functional.nll_loss(log_base, labels) - log_det.mean()
        generative = -(log_base.logsumexp(1) + log_det).mean()  # Eq. 5
        if spec.loss == "ml":
            return generative
        class_term = functional.cross_entropy(log_base, labels)  # Eq. 6
        if spec.class_term == "authors":
            class_term = class_term - log_normal(z).mean()
        return (generative + spec.beta * class_term) / (1 + spec.beta)
