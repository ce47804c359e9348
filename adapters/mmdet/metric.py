"""Open-set figures in `Runner.test()`, beside `CocoMetric`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from detector_ood.api.head import OODHead
from detector_ood.core.errors import OODError
from detector_ood.core.provenance import Provenance
from detector_ood.data import load_dataset
from detector_ood.data.images import image_id
from detector_ood.evaluation.open_set import Outcomes
from detector_ood.evaluation.summary import Run, summarise
from detector_ood.records.matching import Matcher, Outcome

_LEADING = ("unknown_flagged", "correct_flagged", "caught", "within_photo_auroc")


@METRICS.register_module()
class OpenSetMetric(BaseMetric):
    """The figures of `evaluate` for the head, and the main ones for the detector's confidence.

    Args:
        ann_file: The test set's labels, in any format that `load_dataset` reads. MMDetection's own data set cannot
            serve: it drops the objects of classes that the detector does not know.
        flow: The head's checkpoint, to make sure that it was not fitted on the test images.
    """

    default_prefix = "ood"

    def __init__(self, ann_file: str, flow: str, split: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.dataset = load_dataset(ann_file, split)
        images = np.array([image_id(sample.image_path) for sample in self.dataset])
        OODHead.load(flow).provenance.check_apart(Provenance("the test set", images=images))
        self.samples = {sample.image_path.resolve(): sample for sample in self.dataset}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        matcher = Matcher(self.dataset_meta["classes"], self.dataset.class_names)
        for each in data_samples:
            kept = each["pred_instances"]
            if "is_ood" not in kept:
                raise OODError("The predictions carry no scores. Add the `with_ood` entry to the config's `model`.")
            if (sample := self.samples.get(Path(each["img_path"]).resolve())) is None:
                raise OODError(f"The test image {each['img_path']} is not in the metric's `ann_file`.")
            judged = kept["ood_p_value"] < 1
            names = ("bboxes", "labels", "ood_log_likelihood", "scores", "is_ood")
            boxes, labels, *columns = (kept[name][judged].float().cpu().numpy() for name in names)
            outcome, _, lies_on = matcher(boxes, labels.astype(int), sample)
            self.results.append(
                (np.column_stack([labels, outcome, lies_on, *columns]), matcher.unknown_objects(sample))
            )

    def compute_metrics(self, results: list[tuple[np.ndarray, int]]) -> dict[str, float]:
        rows = np.concatenate([each for each, _ in results])
        image = np.repeat(np.arange(len(results)), [len(each) for each, _ in results])
        (labels, outcome, lies_on), (likelihood, confidence, flagged) = rows[:, :3].T.astype(int), rows[:, 3:].T
        test = Outcomes(labels, outcome, image, lies_on, sum(count for _, count in results))
        ours, plain = (
            summarise([run], test, self.dataset_meta["classes"], resamples=0).figures
            for run in (Run(likelihood, flagged > 0), Run(confidence))
        )
        return {
            **{name: ours[name].mean for name in dict.fromkeys([*_LEADING, *ours]) if name in ours},
            **{f"confidence_{name}": plain[name].mean for name in ("caught", "auroc") if name in plain},
            "correct_boxes": int((outcome == Outcome.CORRECT).sum()),
            "unknown_boxes": int((outcome == Outcome.UNKNOWN).sum()),
        }
