"""The terms' weights, from examples of what should be flagged."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

_SHARPNESS = 2.0  # weights that add up to this give about the right slope for the logistic loss
_NEWTON_STEPS = 50


def learn_weights(familiar: Tensor, unfamiliar: Tensor, prior: Tensor, stiffness: float) -> Tensor:
    """Logistic regression between two sets of (N, T) terms, with no negative weight, drawn towards `prior`.

    The result adds up to what `prior` does.
    """
    signed = torch.cat([pad(familiar, (0, 1), value=1), -pad(unfamiliar, (0, 1), value=1)]).double()
    shares = torch.cat([torch.full((len(each),), 1 / len(each)) for each in (familiar, unfamiliar)]).double()
    start = pad(prior / prior.sum() * _SHARPNESS, (0, 1)).double()  # the last is the bias
    is_weight = torch.arange(len(start)) < len(prior)
    pull = stiffness * is_weight.double()

    def loss(point: Tensor) -> Tensor:
        return shares @ softplus(-signed @ point) + pull @ (point - start).square()

    point = start
    for _ in range(_NEWTON_STEPS):
        wrong = (-signed @ point).sigmoid()
        gradient = 2 * pull * (point - start) - (shares * wrong) @ signed
        hessian = signed.T * (shares * wrong * (1 - wrong)) @ signed + (2 * pull + 1e-9).diag()
        free, step = ~is_weight | (point > 0) | (gradient < 0), torch.zeros_like(point)
        step[free] = torch.linalg.solve(hessian[free][:, free], gradient[free])
        trials = (point - step / 2**halvings for halvings in range(30))
        allowed, least = (torch.where(is_weight, each.clamp(min=0), each) for each in trials), loss(point) - 1e-12
        if (better := next((each for each in allowed if loss(each) < least), None)) is None:
            break
        point = better
    weights = point[:-1].float()
    return weights * prior.sum() / weights.sum() if weights.sum() > 0 else prior
