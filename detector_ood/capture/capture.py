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
from detector_ood.capture.trace import Trace
from detector_ood.core.detections import Rows
from detector_ood.core.errors import OODError
from detector_ood.core.views import Source, view


class Tap(NamedTuple):
    """A module to listen to, and what to keep of its output. For a view, that is a list of (B, C, H, W) maps."""

    module: nn.Module
    keep: Callable[[Any], Any] = lambda output: [output]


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
        self.trace = Trace()
        self.tapped: dict[str, list[Any]] = defaultdict(list)
        self.calls: list[tuple[Tensor | None, Tensor]] = []
        self._classifiers = classifiers
        self._taps = [(name, tap) for name, tap in taps if name in views or view(name).source is not Source.MAP]
        self._first_ids = [0]

    @contextmanager
    def recording(self, trace: bool = True) -> Iterator[None]:
        with ExitStack() as stack:

            def on_classifier(args: tuple[Any, ...], logits: Tensor) -> None:
                self.calls.append((args[0] if "head" in self.views else None, logits))
                self.trace.mark(logits, self._first_ids[-1])
                self._first_ids.append(self._first_ids[-1] + logits.numel())
                if trace and len(self.calls) == 1:  # the backbone thus runs untraced, at full speed
                    stack.enter_context(self.trace)

            listeners: dict[nn.Module, list[Listener]] = defaultdict(list)
            for module in set(self._classifiers):
                listeners[module].append(on_classifier)
            for name, tap in self._taps:
                listeners[tap.module].append(partial(self._on_tap, name, tap))
            stack.enter_context(listening(listeners))
            yield

    def _on_tap(self, name: str, tap: Tap, args: tuple[Any, ...], output: Any) -> None:
        self.tapped[name] += tap.keep(output)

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
        ids, starts = self.origins(scores), np.array(self._first_ids)
        call = starts.searchsorted(ids, side="right") - 1
        return call, ids - starts[call]

    def _columns(self, call: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Which of its candidate's logits each of `locate`'s positions is."""
        is_dense = isinstance(self._classifiers[0], nn.Conv2d)
        cells = np.array([logits.shape[2:].numel() if is_dense else 1 for _, logits in self.calls], dtype=int)
        return position // cells[call] % self.width

    def rows(self, call: np.ndarray, position: np.ndarray) -> Rows:
        """The `logits` and `head` views of the candidates at `locate`'s positions."""
        device = self.calls[0][1].device if self.calls else None
        views = {"logits": torch.zeros(len(call), self.width, device=device)}
        if "head" in self.views:
            # Pyramid levels may differ in width; the narrower ones are padded with zeros.
            views["head"] = torch.zeros(len(call), max(map(_input_width, self._classifiers)), device=device)
        for index in set(call.tolist()):
            boxes = np.flatnonzero(call == index)
            features, logits = self.calls[index]
            if isinstance(self._classifiers[0], nn.Conv2d):
                image, channel, y, x = (axis[:, None] for axis in np.unravel_index(position[boxes], logits.shape))
                own_logits = logits[image, channel - channel % self.width + np.arange(self.width), y, x]
                own_features = None if features is None else features[image[:, 0], :, y[:, 0], x[:, 0]]
            else:
                row = np.unravel_index(position[boxes] // self.width, logits.shape[:-1])
                own_logits, own_features = logits[row], None if features is None else features[row]
            views["logits"][boxes] = own_logits.detach().float()
            if own_features is not None:
                views["head"][boxes, : own_features.shape[1]] = own_features.detach().float()
        return Rows(views, self._columns(call, position))


def _input_width(classifier: Any) -> int:
    return int(classifier.in_channels if isinstance(classifier, nn.Conv2d) else classifier.in_features)
