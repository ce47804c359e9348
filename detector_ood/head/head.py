"""`OODHead`: views in; log-likelihood, p-value and flag out."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import torch
from onnx.helper import set_model_props
from torch import Tensor

from detector_ood.errors import OODError, listing
from detector_ood.files import StrPath, write_whole
from detector_ood.head.calibration import Calibration
from detector_ood.head.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from detector_ood.head.engine import Engine, as_onnx, score
from detector_ood.head.inputs import checked_boxes, checked_views
from detector_ood.head.scores import Scores
from detector_ood.recipe import Recipe

DEFAULT_RATE = 0.05
MIN_HELD_OUT = math.ceil(1 / DEFAULT_RATE) - 1
MAX_SEEN_IMAGES = 50_000  # beyond, the lowest hashes are a random sample, which still finds any sizeable overlap


class OODHead:
    """A fitted and calibrated density over a detector's views. It knows tensors, and nothing of detectors.

    It always computes in float32 on the CPU, and returns its scores on the device of the labels.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.info, self.density, self.calibration, self.fit_images, self.site_images = checkpoint
        self._view_names = list(self.density.view_weights)

    @staticmethod
    def fit(
        views: Mapping[str, Tensor],
        labels: Tensor,
        image_ids: Any = None,
        recipe: StrPath | Recipe = "default",
        *,
        seed: int = 0,
        class_names: Sequence[str] | None = None,
        unknowns: tuple[Mapping[str, Tensor], Tensor] | None = None,
    ) -> "OODHead":
        """Fit on familiar boxes.

        Args:
            views: (N, D) tensors by name. The recipe's views that are absent are done without.
            labels: (N,) the detector's label for each box.
            image_ids: (N,) so that boxes of one image are held out together. Without it, each box is an image.
            unknowns: The views and labels of a few boxes that should be flagged. They set the terms' weights.
        """
        from detector_ood.fitting.head import fit_head

        examples = checked_boxes(*unknowns) if unknowns else None
        return fit_head(checked_boxes(views, labels, image_ids), recipe, seed, class_names, examples)

    @staticmethod
    def load(path: StrPath) -> "OODHead":
        return OODHead(read_checkpoint(path))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, an earlier file at `path` stays whole."""
        write_checkpoint(Checkpoint(self.info, self.density, self.calibration, self.fit_images, self.site_images), path)

    def __call__(self, views: Mapping[str, Tensor], labels: Any, false_alarm_rate: float = DEFAULT_RATE) -> Scores:
        self.check_rate(false_alarm_rate)
        total, p_value, parts = self._engine(*checked_views(views, labels, self.info.view_sizes))
        columns = [total, p_value, p_value <= false_alarm_rate, parts]
        if isinstance(labels, Tensor) and not labels.is_cpu:
            columns = [column.to(labels.device, non_blocking=True) for column in columns]
        return Scores(self._view_names, *columns)

    def calibrate(self, source: Any, data: Any = None, *, split: str | None = None) -> "OODHead":
        """Reset the p-values from familiar boxes of a new site. The density stays as it is.

        Call it as `calibrate(detector, folder)`, with or without labels, `calibrate(records)`, or
        `calibrate(views, labels)`. Models that wrap this head follow at once.
        """
        from detector_ood.fitting.detector import calibration_boxes

        boxes = (
            checked_boxes(source, data) if isinstance(source, Mapping) else calibration_boxes(self, source, data, split)
        )
        scores = self(boxes.views, boxes.labels, max(DEFAULT_RATE, self.calibration.lowest_rate)).log_likelihood
        self.calibration = fit_calibration(scores, boxes.labels, len(self.info.class_names))
        self.site_images = boxes.images.unique()[: 0 if isinstance(source, Mapping) else MAX_SEEN_IMAGES]
        vars(self).pop("_engine", None)
        return self

    def export_onnx(self, path: StrPath, false_alarm_rate: float = DEFAULT_RATE) -> None:
        """Write the head with its calibration as one ONNX file, for any number of boxes."""
        self.check_rate(false_alarm_rate)
        if self._has_splines:
            raise OODError("A spline flow cannot be exported. Fit with the architecture 'glow' or 'realnvp'.")
        model = as_onnx(self.density.compile(), self.calibration, self.info.view_sizes, false_alarm_rate)
        notes = {"class_names": self.info.class_names, "views": self._view_names, "false_alarm_rate": false_alarm_rate}
        set_model_props(model, {key: msgspec.json.encode(value).decode() for key, value in notes.items()})
        write_whole(path, model.SerializeToString())

    def prepare(self) -> None:
        """Build the fast form now, which the first call would otherwise do."""
        self._engine  # noqa: B018

    @property
    def uncovered_classes(self) -> list[str]:
        """The classes of which the fit had no box. Theirs are compared with familiar boxes of any class."""
        detector, names = self.info.detector, self.info.class_names
        first = detector.first_class if detector else 0
        return [
            name
            for name, count in list(zip(names, self.info.boxes_per_class, strict=True))[first:]
            if not count and name != "N/A"
        ]

    def check_rate(self, false_alarm_rate: float) -> None:
        if not 0 < false_alarm_rate < 1:
            raise OODError(f"The false-alarm rate is a share between 0 and 1, such as 0.05, not {false_alarm_rate}.")
        if false_alarm_rate * (1 + 1e-7) < self.calibration.lowest_rate:
            needed = math.ceil(1 / false_alarm_rate) - 1
            raise OODError(
                f"A false-alarm rate of {false_alarm_rate:g} needs {needed:,} held-out boxes, but "
                f"this flow has {int(self.calibration.boxes.sum()):,}. Fit or calibrate on more images, or ask for at "
                f"least {self.calibration.lowest_rate:.3g}."
            )

    def check_detector(self, fingerprint: Any) -> None:
        if self.info.detector and (reason := self.info.detector.difference(fingerprint)):
            raise OODError(
                f"The flow was fitted for another detector ({self.info.detector.name} with the classes "
                f"{listing(self.info.class_names, 5)}). This one differs: {reason}. Load those weights, or fit anew."
            )

    def check_unseen(self, image_ids: np.ndarray) -> None:
        if shared := int(np.isin(image_ids, torch.cat([self.fit_images, self.site_images]).numpy()).sum()):
            raise OODError(
                f"The flow was fitted or calibrated on {shared:,} of the {len(image_ids):,} test images, which would "
                "flatter the figures. Evaluate on another split."
            )

    @property
    def _has_splines(self) -> bool:
        return self.info.recipe.flow.architecture == "nsf"

    @cached_property
    def _engine(self) -> Callable[..., tuple[Tensor, ...]]:
        with torch.autocast("cpu", enabled=False):
            parts = self.density.compile()
            if self._has_splines:
                return torch.autocast("cpu", enabled=False)(partial(score, parts, self.calibration))
            return Engine(as_onnx(parts, self.calibration, self.info.view_sizes, DEFAULT_RATE))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __repr__(self) -> str:
        boxes = sum(self.info.boxes_per_class)
        return f"OODHead(recipe {self.info.recipe.name!r}, views {', '.join(self.info.view_sizes)}, {boxes:,} boxes)"


def fit_calibration(scores: Tensor, labels: Tensor, label_count: int) -> Calibration:
    if len(scores) < MIN_HELD_OUT:
        raise OODError(
            f"Too few boxes: {len(scores)} are left to calibrate on, and a false-alarm rate of {DEFAULT_RATE} needs "
            f"{MIN_HELD_OUT}. Add images of familiar objects."
        )
    return Calibration.fit(scores, labels, label_count, DEFAULT_RATE)
