"""The terms' weights, from examples of what should be flagged."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

_SHARPNESS = 2.0  # weights that add up to this give about the right slope for the logistic loss


def learn_weights(familiar: Tensor, unfamiliar: Tensor, prior: Tensor, stiffness: float) -> Tensor:
    """Logistic regression between two sets of (N, T) terms, with no negative weight, drawn towards `prior`.

    The result adds up to what `prior` does.
    """
    positive, negative = familiar.double().numpy(), unfamiliar.double().numpy()
    start = (prior / prior.sum()).double().numpy() * _SHARPNESS

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:-1], parameters[-1]
        up, down, pull = positive @ weights + bias, negative @ weights + bias, weights - start
        loss = np.logaddexp(0, -up).mean() + np.logaddexp(0, down).mean() + stiffness * pull @ pull
        missed, accepted = expit(-up) / len(up), expit(down) / len(down)
        gradient = accepted @ negative - missed @ positive + 2 * stiffness * pull
        return loss, np.append(gradient, accepted.sum() - missed.sum())

    bounds = [(0, None)] * len(start) + [(None, None)]
    weights = torch.from_numpy(minimize(loss_and_gradient, np.append(start, 0), jac=True, bounds=bounds).x[:-1]).float()
    return weights * prior.sum() / weights.sum() if weights.sum() > 0 else prior
