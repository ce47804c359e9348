"""What one call of a detector leaves behind: its classifiers' inputs and outputs, and its feature maps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detector_ood.capture.hooks import Listener, listening
from detector_ood.capture.lookups import LOST
from detector_ood.capture.stages import STAGES, stage_views
from detector_ood.capture.trace import Preserved, Trace
from detector_ood.core.detections import Rows
from detector_ood.core.errors import OODError
from detector_ood.core.views import Source, view


class Tap(NamedTuple):
    """A module to listen to, and what to keep of its output. For a view, that is a list of (B, C, H, W) maps."""

    module: nn.Module
    keep: Callable[[Any], Any] = lambda output: [output]


class _Marked:
    """Numbers the logits of several calls one after another. Dense ones are (B, anchors * width, H, W)."""

    def __init__(self, width: int, is_dense: bool) -> None:
        self.width, self.is_dense = width, is_dense
        self._starts, self._cells = [0], [1]

    def add(self, shape: torch.Size) -> int:
        """The first id of a new call."""
        self._cells.insert(-1, shape[2:].numel() if self.is_dense else 1)
        self._starts.append(self._starts[-1] + shape.numel())
        return self._starts[-2]

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array(self._starts)
        call = starts.searchsorted(ids, side="right") - 1
        return call, ids - starts[call]

    def columns(self, call: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Which of its candidate's logits each position is."""
        return position // np.array(self._cells)[call] % self.width

    def candidate_of(self, ids: np.ndarray) -> np.ndarray:
        """The position of the candidate's first logit. The stages of a cascade share it."""
        call, position = self.locate(ids)
        return position - self.columns(call, position) * np.array(self._cells)[call]


class Capture:
    """Use `with capture.recording():` around the detector's call, then ask for `rows` and `maps`.

    Args:
        classifiers: The last classification layers, linear or convolutional.
        width: The logits of one candidate box. A convolution gives `anchors * width` channels, anchor by anchor.
        taps: Modules whose output is kept in `tapped`, by name. Several taps of one name add to one list.
        views: The views that will be asked for. Nothing is kept for the others.
    """

    def __init__(
        self, classifiers: Sequence[nn.Module], width: int, taps: Sequence[tuple[str, Tap]], views: Collection[str]
    ) -> None:
        self.width, self.views = width, views
        self._marked = _Marked(width, any(isinstance(each, nn.Conv2d) for each in classifiers))
        self.trace = Trace(self._marked.candidate_of)
        self.tapped: dict[str, list[Any]] = defaultdict(list)
        self._calls: list[tuple[Preserved | None, Preserved]] = []
        self._classifiers = classifiers
        self._taps = [(name, tap) for name, tap in taps if name in views or view(name).source is not Source.MAP]

    @contextmanager
    def recording(self, trace: bool = True) -> Iterator[None]:
        with ExitStack() as stack:

            def on_classifier(args: tuple[Any, ...], logits: Tensor) -> None:
                if not trace and torch.jit.is_tracing():  # a graph's tensors are never overwritten
                    self._calls.append((Preserved(args[0]), Preserved(logits)))
                    return
                features = self.trace.preserve(args[0]) if "head" in self.views else None
                self._calls.append((features, self.trace.preserve(logits)))
                self.mark(logits)
                if trace and len(self._calls) == 1:  # the backbone thus runs untraced, at full speed
                    stack.enter_context(self.trace)

            listeners: dict[nn.Module, list[Listener]] = defaultdict(list)
            for module in set(self._classifiers):
                listeners[module].append(on_classifier)
            for name, tap in self._taps:
                listeners[tap.module].append(partial(self._on_tap, name, tap))
            stack.enter_context(listening(listeners))
            yield

    def mark(self, logits: Tensor) -> None:
        """Trace from this tensor on. The classifiers' outputs are marked without being asked for."""
        self.trace.mark(logits, self._marked.add(logits.shape))

    @property
    def calls(self) -> list[tuple[Tensor | None, Tensor]]:
        """The classifiers' inputs and outputs, as they were at the time."""
        return [(features.values if features else None, logits.values) for features, logits in self._calls]

    def _on_tap(self, name: str, tap: Tap, args: tuple[Any, ...], output: Any) -> None:
        self.tapped[name] += tap.keep(output)

    def read_stages(self, input_size: Sequence[int]) -> None:
        """Take `backbone` and `mid` from the tap `STAGES`. If the trunk ran twice, its first pass saw the image."""
        if passes := self.tapped.get(STAGES):
            self.tapped.update(stage_views(passes[0], input_size))

    def maps(self, image: int) -> Mapping[str, list[Tensor]]:
        """One image's (C, H, W) feature maps, by view."""
        return {name: [each[image] for each in maps] for name, maps in self.tapped.items() if name in self.views}

    def origins(self, scores: Tensor) -> np.ndarray:
        """The id of the marked element behind each kept score."""
        ids = self.trace.origins(scores)
        if (ids == LOST).any():
            raise OODError(
                "The kept boxes cannot be traced back to their logits. The detector's post-processing makes new "
                "scores (as Soft-NMS and box merging do), or is compiled or scripted. Use plain NMS, and compile "
                "only the backbone."
            )
        return ids

    def locate(self, scores: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For each kept score, the classifier call that it came from and the flat position in that call's output."""
        return self._marked.locate(self.origins(scores))

    def rows(self, call: np.ndarray, position: np.ndarray) -> Rows:
        """The `logits` and `head` views of the candidates at `locate`'s positions."""
        calls = self.calls
        device = calls[0][1].device if calls else None
        views = {"logits": torch.zeros(len(call), self.width, device=device)}
        if "head" in self.views:
            # Pyramid levels may differ in width; the narrower ones are padded with zeros.
            views["head"] = torch.zeros(len(call), max(map(_input_width, self._classifiers)), device=device)
        for index in set(call.tolist()):
            boxes = np.flatnonzero(call == index)
            features, logits = calls[index]
            if self._marked.is_dense:
                image, channel, y, x = (axis[:, None] for axis in np.unravel_index(position[boxes], logits.shape))
                own_logits = logits[image, channel - channel % self.width + np.arange(self.width), y, x]
                own_features = None if features is None else features[image[:, 0], :, y[:, 0], x[:, 0]]
            else:
                row = np.unravel_index(position[boxes] // self.width, logits.shape[:-1])
                own_logits, own_features = logits[row], None if features is None else features[row]
            views["logits"][boxes] = own_logits.detach().float()
            if own_features is not None:
                views["head"][boxes, : own_features.shape[1]] = own_features.detach().float()
        return Rows(views, self._marked.columns(call, position))


def _input_width(classifier: Any) -> int:
    return int(classifier.in_channels if isinstance(classifier, nn.Conv2d) else classifier.in_features)
