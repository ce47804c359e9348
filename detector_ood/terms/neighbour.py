"""The distance to the nearest stored box of the same class.

    -log min_m (x - x_m)' S^-1 (x - x_m),   S the covariance within classes, drawn far towards the identity

After Sun et al., "Out-of-Distribution Detection with Deep Nearest Neighbors", 2022.
"""

from torch import Tensor

from detector_ood.terms.parts.prototypes import PrototypeTerm
from detector_ood.terms.parts.term import Reading, squares


class Neighbour(PrototypeTerm):
    def weights_and_bias(self, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * prototypes, -squares(prototypes)

    def forward(self, reading: Reading) -> Tensor:
        query = reading.inside * self.scale
        distance = (squares(query) - self.best_match(query, reading.classes)).relu()
        return -(distance + reading.outside * self.off_scale + 1e-3).log()
