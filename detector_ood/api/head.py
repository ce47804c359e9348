"""`OODHead`: views in; log-likelihood, p-value and flag out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from detector_ood.core.conditions import usual_conditions
from detector_ood.core.copies import with_copies_grouped
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.files import StrPath
from detector_ood.core.inputs import checked_boxes, checked_views
from detector_ood.core.names import names_by_label
from detector_ood.core.outputs import GRAPH
from detector_ood.core.precision import full_precision
from detector_ood.core.provenance import Provenance
from detector_ood.core.recipe import Recipe, load_recipe
from detector_ood.core.scores import Scores
from detector_ood.core.tracing import refuse_tracing
from detector_ood.core.views import needs_encoder
from detector_ood.fitting.calibrate import site_calibration
from detector_ood.fitting.examples import Answer, taught
from detector_ood.fitting.fit import Material, fit_checkpoint
from detector_ood.score.checkpoint import MAX_SEEN_IMAGES, Checkpoint, read_checkpoint, write_checkpoint
from detector_ood.score.export import head_graph
from detector_ood.score.memory import FAMILIAR
from detector_ood.terms.word import Word

_CHUNK = 1024  # rows whose activations stay in the cache


class OODHead:
    """What is fitted for one detector, and judges its boxes. Its computation is the module `score`.

    It always computes in float32 on the CPU, and returns its scores on the device of the labels.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.info, self.score, self.fit_images, self.site_images, self.memory, self.examples = checkpoint
        self.score.label_limit = self.info.label_limit

    @property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.info, self.score, self.fit_images, self.site_images, self.memory, self.examples)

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
            unknowns: The views and labels of a few boxes that should be flagged, for `teach`.
        """
        boxes = checked_boxes(views, labels, image_ids)
        boxes, _ = with_copies_grouped(boxes, boxes[:0])
        head = OODHead(fit_checkpoint(Material(boxes, names_by_label(class_names)), load_recipe(recipe), seed))
        return head.teach(unknown=tuple(unknowns)) if unknowns else head

    @staticmethod
    def load(path: StrPath) -> "OODHead":
        return OODHead(read_checkpoint(path))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. It replaces only an earlier head, which stays whole if writing fails."""
        write_checkpoint(self._checkpoint, path)

    def __call__(self, views: Mapping[str, Tensor], labels: Any, false_alarm_rate: float = DEFAULT_RATE) -> Scores:
        """Judge every box given. The rate is about those whose confidence reaches `info.min_confidence`."""
        refuse_tracing()
        self.score.calibration.check_rate(false_alarm_rate)
        checked = checked_views(views, labels, self.info.view_sizes)
        total, p_value, parts = self._scored(*checked)
        columns = [total, p_value, p_value <= false_alarm_rate, parts]
        if isinstance(labels, Tensor) and not labels.is_cpu:
            columns = [column.to(labels.device) for column in columns]
        log_likelihood, p_value, is_ood, parts = columns
        return Scores(self.score.view_names, log_likelihood, p_value, is_ood, parts, self._looks_like(*checked))

    def _looks_like(self, views: Mapping[str, Tensor], labels: Tensor) -> np.ndarray | None:
        names = None
        if self.info.vocabulary:
            word = next(each for each in self.score.modules() if isinstance(each, Word))
            crops = views[word.view]
            names = np.where(crops.any(1).numpy(), np.array(self.info.vocabulary)[word.likeliest(crops).numpy()], "")
        if self.info.taught_names and (lesson := self.score.lesson):
            chunks = torch.arange(len(labels)).split(_CHUNK)
            with full_precision():
                found = [
                    lesson.name_of({key: each[rows] for key, each in views.items()}, self.score.known(labels[rows]))
                    for rows in chunks
                ]
            own = np.array([*self.info.taught_names, ""])[torch.cat(found).numpy()]
            names = own if names is None else np.where(own == "", names, own)
        return names

    def in_doubt(self, views: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """The boxes for which a second network is to be asked. Until then, its view may be zero."""
        if not self.score.sum.asks_in_doubt:
            return torch.ones(len(labels), dtype=torch.bool)
        with full_precision():
            return self.score.in_doubt(*checked_views(views, labels, self.info.view_sizes))

    def _scored(self, views: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, ...]:
        if len(labels) <= _CHUNK:
            with full_precision():
                return self.score(views, labels)
        # Filled in place: small results that are kept between large steps would pin gigabytes of freed memory.
        whole = torch.empty(len(labels)), torch.empty(len(labels)), torch.empty(len(labels), len(self.score.view_names))
        for span in (slice(start, start + _CHUNK) for start in range(0, len(labels), _CHUNK)):
            own = self._scored({name: view[span] for name, view in views.items()}, labels[span])
            for column, values in zip(whole, own, strict=True):
                column[span] = values
        return whole

    def calibrate(self, source: Any, data: Any = None, *, split: str | None = None) -> "OODHead":
        """Reset the p-values from familiar boxes of a new site. The log-likelihoods stay as they are.

        Call it as `calibrate(detector, folder)`, with or without labels, `calibrate(records)`, or
        `calibrate(views, labels)`. Models that wrap this head follow at once.
        """
        info = self.info
        if isinstance(source, Mapping):
            boxes, images = checked_boxes(source, data), self.site_images[:0]
        else:
            from detector_ood.api.sources import site_boxes  # here, so that loading a head needs no data reader

            boxes, site = site_boxes(self.info, self._provenance(self.fit_images), source, data, split)
            detector = info.detector and structs.replace(info.detector, preparation=site.detector.preparation)
            info = structs.replace(info, detector=detector, conditions=usual_conditions(site.conditions))
            images = boxes.images.unique()[:MAX_SEEN_IMAGES]
        views, _ = checked_views(boxes.views, boxes.labels, self.info.view_sizes)
        self.score.calibration, self.memory = site_calibration(self.score, replace(boxes, views=views))
        self.info, self.site_images = info, images
        return self

    def teach(
        self, unknown: Any = None, familiar: Any = None, *, answers: StrPath | None = None, records: Any = None
    ) -> "OODHead":
        """A new head, which flags and names things like `unknown`, accepts things like `familiar`, and is recalibrated.

        It also keeps what this head was taught. This head stays as it is.

        Args:
            unknown: `Records` or `(views, labels)`; or a dictionary of those, by name.
            familiar: `Records` or `(views, labels)`.
            answers: The file that the review page saved; or a labelled COCO file, with the `records` of its images.
        """
        from detector_ood.api.answers import AnswerReader  # here, so that loading a head needs no data reader
        from detector_ood.records.records import Records

        sizes = {name: self.info.view_sizes[name] for name in self.score.teachable_views(self.info.view_sizes)}
        reader = AnswerReader(self.provenance, sizes)
        given: list[Answer] = []
        if unknown is not None:
            given += reader.unknown(unknown)
        if familiar is not None:
            given.append(reader.answer(familiar, None))
        if answers is not None:
            given += reader.file(
                answers, records if isinstance(records, Records | None) else Records.load(records, sizes)
            )
        with full_precision():
            return OODHead(taught(self._checkpoint, given))

    @property
    def taught(self) -> dict[str | None, int]:
        """How many examples it has of each name, and under None, of boxes that are fine."""
        counts = Counter(self.examples.names.tolist() if self.examples else ())
        return {None if index == FAMILIAR else self.info.taught_names[index]: count for index, count in counts.items()}

    def export_onnx(self, path: StrPath, false_alarm_rate: float = DEFAULT_RATE) -> None:
        """Write the head with its calibration as one ONNX file, for any number of boxes."""
        self.score.calibration.check_rate(false_alarm_rate)
        GRAPH.write(path, head_graph(self.score, self.info, false_alarm_rate))

    @property
    def uncovered_classes(self) -> list[str]:
        """The classes of which the fit had too few boxes. They are judged by what carries over between classes."""
        return self.info.classes_outside(self.score.is_covered.tolist())

    @property
    def provenance(self) -> Provenance:
        return self._provenance(
            torch.cat([self.fit_images, self.site_images, *([self.examples.images] if self.examples else [])])
        )

    def _provenance(self, images: Tensor) -> Provenance:
        encoder = self.info.recipe.encoder if needs_encoder(self.info.view_sizes) else None
        return Provenance("the head", self.info.detector, encoder, images.numpy())

    def __repr__(self) -> str:
        boxes = sum(self.info.boxes_per_class)
        return f"OODHead(recipe {self.info.recipe.name!r}, views {', '.join(self.info.view_sizes)}, {boxes:,} boxes)"
