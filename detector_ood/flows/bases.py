"""Base distributions. Each gives `log p(z|y)` as (N, K); an unconditional one has K = 1."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector_ood.core.flow_spec import FlowSpec
from detector_ood.flows.blocks import mlp

_DRAWS = 8192


def log_normal(z: Tensor) -> Tensor:
    return -0.5 * (z.square().sum(-1) + z.shape[-1] * math.log(2 * math.pi))


class Mixture(nn.Module):
    """One diagonal Gaussian a class (MoG). With one class at the origin, it is the standard normal."""

    def __init__(self, size: int, classes: int, distance: float, learn: bool) -> None:
        super().__init__()
        directions = functional.normalize(nn.init.orthogonal_(torch.empty(classes, size)), dim=1)
        self.means = nn.Parameter(distance * directions, requires_grad=learn)
        self.log_scales = nn.Parameter(torch.zeros(classes, size), requires_grad=learn)

    def quadratic_form(self) -> tuple[Tensor, Tensor, Tensor]:
        """`log p(z|y) = z**2 @ squares.T + z @ linear.T + constant`, which needs no (N, K, D) tensor."""
        precision = (-2 * self.log_scales).exp()
        constant = log_normal(self.means * precision.sqrt()) - self.log_scales.sum(1)
        return -0.5 * precision, self.means * precision, constant

    def forward(self, z: Tensor) -> Tensor:
        squares, linear, constant = self.quadratic_form()
        return z.square() @ squares.T + z @ linear.T + constant

    def sample(self, labels: Tensor) -> Tensor:
        return self.means[labels] + self.log_scales[labels].exp() * torch.randn_like(self.means[labels])


class Resampled(nn.Module):
    """The resampled base (cRSB, Eq. 3; RSB with one class): a normal, thinned by a learnt acceptance `a(z)[y]`.

    p(z|y) = pi(z) * ((1 - alpha_y) * a(z)[y] / Z_y + alpha_y),   Z_y = E_pi[a(z)[y]],   alpha_y = (1 - Z_y)^(T - 1)
    """

    z: Tensor
    z_error: Tensor

    def __init__(self, size: int, classes: int, spec: FlowSpec) -> None:
        super().__init__()
        self.size, self.truncation, self.epsilon = size, spec.truncation, spec.epsilon
        self.acceptance = mlp(size, spec.acceptance_layers, spec.acceptance_width, classes, spec.dropout)
        self.register_buffer("z", torch.full((classes,), 0.5))
        self.register_buffer("z_error", torch.zeros(classes))

    def log_weights(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """For normalisers `z`: `log((1 - alpha) / Z)` and `log(alpha)`."""
        z = z.clamp(1e-12, 1 - 1e-6)
        log_alpha = (self.truncation - 1) * torch.log1p(-z)
        return (-torch.expm1(log_alpha) / z).log(), log_alpha

    def forward(self, latents: Tensor) -> Tensor:
        if self.training:
            # The value of Z comes from the running mean, its gradient from this step's draws.
            both = self.acceptance(torch.cat([latents, torch.randn_like(latents)]))
            logits, drawn = both[: len(latents)], both[len(latents) :].sigmoid().mean(0)
            self.z.lerp_(drawn.detach(), self.epsilon)
            z = self.z + drawn - drawn.detach()
        else:
            logits, z = self.acceptance(latents), self.z
        log_gain, log_alpha = self.log_weights(z)
        return log_normal(latents)[:, None] + torch.logaddexp(log_gain + functional.logsigmoid(logits), log_alpha)

    @torch.no_grad()
    def estimate_z(self, relative_error: float) -> None:
        """Draw until each Z has that standard error. Below 1 / T, Z hardly moves the density, so that is the scale."""
        total, squares, count = torch.zeros_like(self.z).double(), torch.zeros_like(self.z).double(), 0
        while True:
            accepted = self.acceptance(torch.randn(_DRAWS, self.size).to(self.z)).sigmoid()
            total, squares, count = total + accepted.sum(0), squares + accepted.square().sum(0), count + _DRAWS
            self.z.copy_(total / count)
            self.z_error.copy_(((squares / count - (total / count) ** 2).clamp(min=0) / count).sqrt())
            if not (self.z_error > relative_error * self.z.clamp(min=1 / self.truncation)).any():
                return

    @torch.no_grad()
    def sample(self, labels: Tensor) -> Tensor:
        latents = torch.randn(len(labels), self.size).to(self.z)
        waiting = torch.arange(len(labels), device=labels.device)
        for _ in range(self.truncation - 1):  # the T-th draw is kept whatever it is
            chance = self.acceptance(latents[waiting]).sigmoid().gather(1, labels[waiting, None])[:, 0]
            waiting = waiting[torch.rand_like(chance) >= chance]
            latents[waiting] = torch.randn_like(latents[waiting])
        return latents


def make_base(size: int, classes: int, spec: FlowSpec) -> Mixture | Resampled:
    if spec.base == "gaussian":
        return Mixture(size, 1, distance=0, learn=False)
    if spec.base == "mog":
        return Mixture(size, classes, spec.mean_distance, spec.learn_mixture)
    return Resampled(size, classes if spec.base == "crsb" else 1, spec)
