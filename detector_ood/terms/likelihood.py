"""The paper's score: a normalizing flow on the whole view, over a base with one density a class.

    log sum_y p(z|y) + log|det J|,   z = f(x)

Feng et al., "Topology-Matching Normalizing Flows for Out-of-Distribution Detection in Robot Learning", 2023, Eq. 7.
"""

from torch import Tensor

from detector_ood.terms.parts.flow_term import FlowTerm
from detector_ood.terms.parts.term import Familiar, Reading


class Likelihood(FlowTerm):
    uses_subspace = False

    def fit(self, familiar: Familiar) -> None:
        self.fit_flow(familiar.reading.values, familiar)

    def forward(self, reading: Reading) -> Tensor:
        return self.log_likelihood(reading.values)
