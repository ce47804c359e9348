"""The choices that make a flow, as a recipe file states them. The upper bounds keep a bad file from filling memory."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Depth = Annotated[int, Meta(ge=1, le=8)]
Width = Annotated[int, Meta(ge=1, le=1024)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Rate = Annotated[float, Meta(gt=0, le=1)]


class FlowSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """`blocks x [layers x width]`, in the paper's notation."""

    architecture: Literal["glow", "realnvp", "nsf"] = "glow"
    blocks: Annotated[int, Meta(ge=0, le=64)] = 8
    layers: Depth = 2
    width: Width = 64

    base: Literal["gaussian", "mog", "rsb", "crsb"] = "crsb"
    acceptance_layers: Depth = 3
    acceptance_width: Width = 128
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.1
    truncation: Annotated[int, Meta(ge=2, le=10_000)] = 100  # T
    epsilon: Rate = 0.05  # the rate of Z's running mean
    z_error: Annotated[float, Meta(ge=1e-4, le=1)] = 0.005  # the standard error of Z, as a share of max(Z, 1 / T)
    mean_distance: Amount = 3.0  # of the mixture's means from the origin, at the start
    learn_mixture: bool = True

    loss: Literal["ml", "cls", "ib"] = "ib"
    beta: Amount = 1.0
    sigma: Amount = 0.5
    class_term: Literal["equation", "authors"] = "equation"

    def __post_init__(self) -> None:
        if self.loss != "ml" and self.base in ("gaussian", "rsb"):
            raise ValueError(f"the base {self.base!r} has no classes, so its loss must be 'ml'")
        if self.class_term == "authors" and (self.base, self.loss) != ("crsb", "ib"):
            raise ValueError("the authors' class term is defined for the base 'crsb' with the loss 'ib'")


class TrainingSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """Training ends after `epochs` or `steps`, whichever comes first, or when the held-out loss stops falling."""

    optimizer: Literal["adam", "adamax"] = "adam"
    learning_rate: Rate = 3e-3
    schedule: Literal["cosine", "constant"] = "cosine"
    batch_size: Count = 512
    epochs: Count = 150
    steps: Count = 1500
    patience: Rate = 0.3  # the share of the schedule without a better held-out loss that ends it
