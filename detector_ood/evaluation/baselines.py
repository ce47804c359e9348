"""The methods that heads are compared with. Each maps (familiar training boxes, test boxes, seed) to test scores.

Higher is more familiar, for all of them.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.core.errors import OODError, require
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records

Baseline = Callable[[Records, Records, int], np.ndarray]
_NEIGHBOUR = 5
_MAX_SCENES = 2000
_COMPONENTS = (3, 6, 10, 15)


def class_logits(records: Records) -> Tensor:
    """The logits without the background's or objectness's."""
    return records.views["logits"][:, slice(*records.detector.class_columns)].double()


def class_probabilities(records: Records) -> Tensor:
    """(N, classes). What a row lacks to one is the chance of background."""
    if records.detector.activation == "softmax":
        return records.views["logits"].double().softmax(1)[:, slice(*records.detector.class_columns)]
    chances = class_logits(records).sigmoid()
    return chances / chances.sum(1, keepdim=True).clamp(min=1)


def negative_entropy(probabilities: Tensor) -> np.ndarray:
    complete = torch.cat([probabilities, (1 - probabilities.sum(1, keepdim=True)).clamp(min=0)], dim=1)
    return torch.xlogy(complete, complete).sum(1).numpy()


def softmax(train: Records, test: Records, seed: int) -> np.ndarray:
    """The detector's own confidence."""
    return test.scores


def class_softmax(train: Records, test: Records, seed: int) -> np.ndarray:
    """The highest softmax over the class logits alone, as log-odds, which do not round to a tie."""
    logits = class_logits(test).sort(descending=True).values
    return (logits[:, 0] - logits[:, 1:].logsumexp(1)).numpy() if logits.shape[1] > 1 else np.zeros(len(test))


def scene(train: Records, test: Records, seed: int) -> np.ndarray:
    """The cosine of the whole photo to the nearest other one without unknowns. It never looks at the box.

    Without training records, the test photos that hold no unknown object serve.
    """
    if train.scenes is None or test.scenes is None or train.unknown_objects is None:
        raise OODError("The method 'scene' needs records of format 2. Extract them anew.")
    plain = np.unique(train.image[train.outcome != Outcome.UNKNOWN])
    plain = plain[train.unknown_objects[plain] == 0]
    plain = plain[:: len(plain) // _MAX_SCENES + 1]
    if len(plain) < 2:
        return np.zeros(len(test))
    bank, bank_ids, scores = normalize(torch.from_numpy(train.scenes[plain]).float()), train.image_ids[plain], []
    for rows in np.array_split(np.arange(len(test.scenes)), len(test.scenes) // 4096 + 1):
        cosines = (normalize(torch.from_numpy(test.scenes[rows]).float()) @ bank.T).numpy()
        scores.append(np.where(test.image_ids[rows, None] == bank_ids, -1, cosines).max(1))
    return np.concatenate(scores)[test.image]


def entropy(train: Records, test: Records, seed: int) -> np.ndarray:
    return negative_entropy(class_probabilities(test))


def max_logit(train: Records, test: Records, seed: int) -> np.ndarray:
    """Hendrycks et al., 2022."""
    return class_logits(test).amax(1).numpy()


def energy(train: Records, test: Records, seed: int) -> np.ndarray:
    """`log sum exp` of the class logits (Liu et al., 2020)."""
    return class_logits(test).logsumexp(1).numpy()


def _squared_distances(train: Tensor, labels: np.ndarray, test: Tensor) -> Tensor:
    """(N, classes) Mahalanobis distances to the class means, under one shared covariance."""
    classes, index = torch.from_numpy(labels).unique(return_inverse=True)
    means = torch.stack([train[index == each].double().mean(0) for each in range(len(classes))])
    variances, axes = torch.linalg.eigh(torch.atleast_2d((train - means[index]).T.cov(correction=0)))
    whiten = axes / (variances.clamp(min=0) + 1e-9 * variances.max() + 1e-12).sqrt()
    return torch.cdist(test.double() @ whiten, means @ whiten).square()


def mahalanobis(train: Records, test: Records, seed: int) -> np.ndarray:
    """The distance to the nearest class mean (MD; Lee et al., 2018)."""
    return -_squared_distances(train.views["logits"], train.labels, test.views["logits"]).amin(1).numpy()


def relative_mahalanobis(train: Records, test: Records, seed: int) -> np.ndarray:
    """MD, less the distance under one Gaussian for all classes (RMD; Ren et al., 2021)."""
    overall = _squared_distances(train.views["logits"], np.zeros(len(train)), test.views["logits"])
    return mahalanobis(train, test, seed) + overall[:, 0].numpy()


def gmmdet(train: Records, test: Records, seed: int) -> np.ndarray:
    """The best class's likelihood under a full-covariance mixture (Miller et al., 2021), its size chosen by BIC."""
    points, scores = train.views["logits"].double().numpy(), []
    mixture_of = require("sklearn.mixture", "scikit-learn").GaussianMixture
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", require("sklearn.exceptions").ConvergenceWarning)
        for label in np.flatnonzero(np.bincount(train.labels) > 1):
            own = points[train.labels == label]
            sizes = [size for size in _COMPONENTS if size * own.shape[1] < len(own)] or [1]
            mixtures = [mixture_of(size, reg_covar=1e-4, random_state=seed).fit(own) for size in sizes]
            best = mixtures[int(np.argmin([mixture.bic(own) for mixture in mixtures]))]
            scores.append(best.score_samples(test.views["logits"].double().numpy()))
    return np.max(scores, axis=0)


def neighbours(train: Records, test: Records, seed: int) -> np.ndarray:
    """The cosine to the fifth nearest training box, on the backbone's features if there are any (Sun et al., 2022)."""
    view = next(name for name in ("backbone", "head", "logits") if name in train.views and name in test.views)
    bank, rank = normalize(train.views[view]), min(_NEIGHBOUR, len(train))
    parts = normalize(test.views[view]).split(max(2**24 // len(bank), 1))
    return torch.cat([(part @ bank.T).topk(rank).values[:, -1] for part in parts]).numpy()


UNTRAINED: dict[str, Baseline] = {
    each.__name__: each for each in (softmax, class_softmax, scene, entropy, max_logit, energy)
}
TRAINED: dict[str, Baseline] = {each.__name__: each for each in (mahalanobis, relative_mahalanobis, gmmdet, neighbours)}
