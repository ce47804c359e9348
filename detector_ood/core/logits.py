"""What the columns of the `logits` view mean."""

from typing import NamedTuple

from torch import Tensor

_OWN_IS_BEST = 0.8


class LogitLayout(NamedTuple):
    """Columns `start` to `stop` are classes. Any other is the background's (softmax) or the objectness (sigmoid)."""

    start: int
    stop: int
    label_count: int  # the last label has the last class column
    activation: str

    @classmethod
    def inferred(cls, logits: Tensor, labels: Tensor, label_count: int) -> "LogitLayout | None":
        """For bare tensors: the layout in which a box's own column is nearly always the highest, if there is one."""
        width = logits.shape[1]
        for start, stop, first in ((0, label_count, 0), (1, label_count, 1), (1, label_count + 1, 0)):
            if start < stop <= width:
                best = logits[:, start:stop].argmax(1) + first
                if (best == labels).float().mean() > _OWN_IS_BEST:
                    return cls(start, stop, label_count, "softmax" if start == first else "sigmoid")
        return None

    @property
    def class_count(self) -> int:
        return self.stop - self.start
