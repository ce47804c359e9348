"""What a head says about some boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

FIELDS = ("ood_log_likelihood", "ood_p_value", "is_ood")


@dataclass(frozen=True)
class Scores:
    """One value a box."""

    view_names: Sequence[str]
    log_likelihood: Tensor  # higher is more familiar; always finite
    p_value: Tensor  # the share of held-out familiar boxes that score as low or lower
    is_ood: Tensor
    parts: Tensor  # (N, V): what each of `view_names` adds to `log_likelihood`

    def __len__(self) -> int:
        return len(self.is_ood)

    def fields(self) -> dict[str, Tensor]:
        """The three fields, under the names that they have in a detector's output."""
        return dict(zip(FIELDS, (self.log_likelihood, self.p_value, self.is_ood), strict=True))

    def shares(self) -> dict[str, Tensor]:
        """Why a box was flagged: each view's share of what lowers its log-likelihood. They add up to one."""
        against = self.parts.nan_to_num(1e30, 1e30, 1e30).abs().clamp(1e-30, 1e30)
        return dict(zip(self.view_names, (against / against.sum(1, keepdim=True)).unbind(1), strict=True))

    def split(self, counts: list[int]) -> list["Scores"]:
        columns = (each.split(counts) for each in (self.log_likelihood, self.p_value, self.is_ood, self.parts))
        return [Scores(self.view_names, *row) for row in zip(*columns, strict=True)]
