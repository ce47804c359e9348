"""The text side of a vision-language model."""

from typing import NamedTuple

from torch import Tensor


class Vocabulary(NamedTuple):
    names: list[str]  # everyday things, then the detector's classes that are not among them
    vectors: Tensor  # (V, D) of unit length
    sharpness: float  # the model's own factor from cosines to logits
    own: Tensor  # (L,) each label's index
    everyday: int  # how many of `names` are everyday things, and so known to mean something to the model
