"""What the library needs to know of a detector framework, and how the right adapter is found."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from detector_ood.capture.graph import Whole
from detector_ood.capture.wrapped import Scorer, WrappedDetector
from detector_ood.core.detections import Detections, Rows
from detector_ood.core.errors import OODError, listing
from detector_ood.core.provenance import Provenance
from detector_ood.core.scores import Scores
from detector_ood.core.tracing import is_compiling, refuse_tracing
from detector_ood.core.views import LOGITS, Source, from_source
from detector_ood.data import Dataset

ENTRY_POINT_GROUP = "detector_ood.adapters"


class Adapter(ABC):
    """One detector, as the library sees it. The constructor raises `OODError` for a model it cannot handle."""

    views: Sequence[str] = ("logits", "head", "neck", "backbone", "mid")  # those that the architecture has
    class_names: Sequence[str] | None = None  # by label, if the detector carries them
    label_count: int
    activation = "softmax"  # or "sigmoid": what turns its logits into scores
    has_one_stage = False  # its trunk returns a single map
    channels = 3  # of the images that it takes
    arrays_are_bgr = False  # how its users hand it an image as an array
    takes_tensors = False  # whether `detect` also takes (C, H, W) float tensors, which it passes on as they are

    def __init__(self, detector: Any) -> None:
        self.detector = detector

    @abstractmethod
    def run(self, views: Collection[str], /, *args: Any, **kwargs: Any) -> tuple[Any, list[Detections]]:
        """Call the detector with its own arguments. Returns its untouched output, and each image's boxes."""

    @abstractmethod
    def attach(self, output: Any, scores: Sequence[Scores]) -> Any:
        """`output` with each image's three fields added."""

    @abstractmethod
    def detect(self, images: Sequence[Image], views: Collection[str], min_confidence: float) -> list[Detections]:
        """Detect on pictures in `image_mode`, prepared as the framework prepares them. Weaker boxes may be left out."""

    @property
    def class_columns(self) -> tuple[int, int]:
        """The range of logits that are classes, and not background or objectness. It ends at the last label."""
        return 0, self.label_count

    @property
    def image_mode(self) -> str:
        """Pillow's."""
        if mode := {1: "L", 3: "RGB", 4: "RGBA"}.get(self.channels):
            return mode
        raise OODError(f"Image files cannot fill the detector's {self.channels} channels. Give the images as tensors.")

    @property
    def preparation(self) -> dict[str, str]:
        """The settings by which `detect` turns an image into the network's input. Records and heads note them."""
        return {}

    def serve(self, fitted: Provenance) -> None:
        """Called once with where a head came from, before it scores this detector's boxes."""
        fitted.note_preparation(self.preparation, "this detector")

    def wrap(self, scorer: Scorer) -> Any:
        """What `wrap_with_ood` returns."""
        return WrappedDetector(self, scorer)

    def whole_graph(self, views: Collection[str], example: Any, **settings: Any) -> Whole | None:
        """None if the detector cannot be exported together with the score."""
        return None

    @property
    def classifier_names(self) -> list[str]:
        """The layers that give the logits."""
        return [name for name, each in self.network.named_modules() if each in getattr(self, "classifiers", ())]

    def scored(self, scorer: Scorer, /, *args: Any, **kwargs: Any) -> Any:
        """The detector's output for these arguments, with the three fields."""
        refuse_tracing()
        if is_compiling():  # the compiler would hide the very steps that are watched
            return torch._dynamo.disable(self.scored)(scorer, *args, **kwargs)
        self.check_eval_mode()
        output, found = self.run(scorer.views, *args, **kwargs)
        return self.attach(output, scorer(self.checked(found)))

    def checked(self, found: list[Detections]) -> list[Detections]:
        """`found`, once it is sure that no box's score was traced to the logit of another class than its own."""
        start, stop = self.class_columns
        for each in found:
            if isinstance(each.rows, Rows) and len(each):
                columns, own = each.rows.columns, each.labels.cpu().numpy() + stop - self.label_count
                in_range = 0 <= start < stop <= each.rows[LOGITS].shape[1] and stop - start <= self.label_count
                if not in_range or ((start <= columns) & (columns < stop) & (columns != own)).any():
                    raise OODError(
                        f"{type(self.detector).__name__} is not supported: its labels are not its logits' columns. "
                        "Its post-processing may relabel boxes, or the adapter's `class_columns` may be wrong."
                    )
        return found

    @property
    def all_views(self) -> list[str]:
        """The architecture's views, and those that need only boxes and pixels."""
        return list(dict.fromkeys([*self.views, *from_source(Source.BOX), *from_source(Source.PICTURE)]))

    def weights(self) -> Iterable[Tensor]:
        """The tensors that tell this detector from another."""
        return [each for each in self.detector.state_dict().values() if isinstance(each, Tensor)]

    @property
    def network(self) -> Any:
        return self.detector

    def weights_stamp(self) -> list[int]:
        """Quick to take, and another once weights have been loaded or trained."""
        if vars(self).get("_stamped", (None,))[0] is not (network := self.network):
            places = [(each._parameters, name) for each in network.modules() for name in each._parameters]
            self._stamped = network, places
        weights = [table.get(name) for table, name in self._stamped[1]]
        return [id(each) + (0 if each is None or each.is_inference() else each._version) for each in weights]

    def dataset(self, data: Any, split: str | None) -> Dataset | None:
        """The framework's own kind of data set as a `Dataset`, or None if `data` is not of that kind."""
        return None

    def check_eval_mode(self) -> None:
        if self.network.training or any(module.training for module in self._mode_dependent):
            raise OODError("The detector is in training mode, which changes its outputs. Call `.eval()` on it first.")

    @cached_property
    def _mode_dependent(self) -> list[nn.Module]:
        return [module for module in self.detector.modules() if isinstance(module, _BatchNorm | nn.Dropout)]

    def as_input(self, pixels: Tensor) -> Tensor:
        """On the detector's device, in its precision."""
        return pixels.to(next(self.detector.parameters()))


def check_pixel_range(pixels: Tensor, limit: float = 4) -> None:
    """Catch images scaled 0 to 255, on which a detector gives nonsense without complaint."""
    if pixels.dtype == torch.uint8 or (pixels.numel() and pixels[..., ::16, ::16].amax() > limit):
        raise OODError("The images look scaled 0 to 255, but this detector expects 0 to 1. Divide them by 255.")


def adapter_for(detector: Any) -> Adapter:
    """The adapter whose entry point is named after the module of the detector's class, or of a base class."""
    if isinstance(detector, Adapter):
        return detector
    if isinstance(adapter := getattr(detector, "ood_adapter", None), Adapter):
        return adapter
    if hasattr(detector, "_orig_mod"):
        raise OODError(
            "A detector that is compiled whole hides its logits. Compile its backbone alone, as in "
            "`detector.backbone.body = torch.compile(detector.backbone.body)`, and wrap the detector."
        )
    known = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: -len(entry.name))
    for base in type(detector).__mro__:
        for entry in known:
            if f"{base.__module__}.{base.__name__}.".startswith(f"{entry.name}."):
                return entry.load()(detector)
    raise OODError(
        f"{type(detector).__name__} is not a supported detector. There are adapters for "
        f"{listing(sorted(entry.name for entry in known), 20)}. Pass the model itself, without DataParallel or another "
        "wrapper, or write an adapter (docs/adapters.md)."
    )
