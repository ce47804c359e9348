"""The highest cosine to a stored box of the same class, seen from the overall mean.

    max_m cos(x - mean, x_m - mean),   in the metric of the term `neighbour`

After Sun et al., "Out-of-Distribution Detection with Deep Nearest Neighbors", 2022.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from detector_ood.terms.parts.prototypes import PrototypeTerm
from detector_ood.terms.parts.term import Reading, Setting, squares


class Direction(PrototypeTerm):
    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name if setting.class_count > 1 else "neighbour": 1}  # one class lies all around its own mean

    def weights_and_bias(self, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        return normalize(prototypes), torch.zeros(len(prototypes))

    def forward(self, reading: Reading) -> Tensor:
        query = reading.inside * self.scale
        length = (squares(query) + reading.outside * self.off_scale + 1e-6).sqrt()
        return self.best_match(query / length[:, None], reading.classes)
