"""The invertible layers, from normflows. In its convention `forward` generates and `inverse` normalises."""

import torch
from normflows import flows
from torch import Tensor, nn

from detector_ood.core.flow_spec import FlowSpec

MAX_LOG_SCALE = 2.0


def mlp(inputs: int, layers: int, width: int, outputs: int, dropout: float = 0) -> nn.Sequential:
    """A ReLU network that starts out as zero."""
    hidden = [part for size in [inputs] + [width] * (layers - 1) for part in (nn.Linear(size, width), nn.ReLU())]
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*hidden, nn.Dropout(dropout), last)


class Conditioner(nn.Module):
    """A coupling's shifts and log-scales, interleaved as normflows reads them. Bounded scales cannot overflow."""

    def __init__(self, size: int, spec: FlowSpec) -> None:
        super().__init__()
        self.net = mlp((size + 1) // 2, spec.layers, spec.width, 2 * (size // 2))

    def forward(self, kept: Tensor) -> Tensor:
        shift, raw = self.net(kept).chunk(2, dim=1)
        return torch.stack([shift, MAX_LOG_SCALE * raw.tanh()], dim=2).flatten(1)


class Whitening(flows.Flow):
    """A fixed affine map that gives the data zero mean and unit covariance."""

    mean: Tensor
    matrix: Tensor
    log_det: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("matrix", torch.eye(size))
        self.register_buffer("log_det", torch.zeros(()))

    def fit(self, data: Tensor, noise: float) -> None:
        """`noise` is the deviation of what training adds, which also keeps a constant column from dividing by zero."""
        variances, axes = torch.linalg.eigh(torch.atleast_2d(data.double().T.cov(correction=0)))
        deviations = (variances.clamp(min=0) + noise**2).sqrt()
        self.mean.copy_(data.mean(0))
        self.matrix.copy_(axes / deviations @ axes.T)
        self.log_det.copy_(-deviations.log().sum())

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return torch.linalg.solve(self.matrix, z, left=False) + self.mean, -self.log_det

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return (u - self.mean) @ self.matrix, self.log_det


def _act_norm(size: int) -> flows.Flow:
    layer = flows.ActNorm(size)
    layer.data_dep_init_done.fill_(1)  # on whitened data, its initialisation from data is the identity
    return layer


def block(size: int, spec: FlowSpec, index: int) -> list[flows.Flow]:
    if size == 1:  # nothing to couple: the base does the shaping
        return [_act_norm(size)]
    if spec.architecture == "nsf":
        residual_blocks = max(spec.layers // 2, 1)
        return [flows.CoupledRationalQuadraticSpline(size, residual_blocks, spec.width, reverse_mask=index % 2 == 1)]
    mixing = flows.InvertibleAffine(size, use_lu=False) if spec.architecture == "glow" else flows.Permute(size, "swap")
    return [flows.AffineCouplingBlock(Conditioner(size, spec)), mixing, _act_norm(size)]
