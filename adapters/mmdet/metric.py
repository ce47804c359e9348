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
from detector_ood.evaluation.metrics import Ranking, check_both_kinds
from detector_ood.records.matching import MIN_CONFIDENCE, Matcher, Outcome


@METRICS.register_module()
class OpenSetMetric(BaseMetric):
    """AUROC and TPR of the head and of the detector's confidence.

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
            confident = kept["scores"] >= MIN_CONFIDENCE
            names = ("bboxes", "labels", "ood_log_likelihood", "scores", "is_ood")
            boxes, labels, *columns = (kept[name][confident].float().cpu().numpy() for name in names)
            self.results.append(np.column_stack([matcher(boxes, labels.astype(int), sample)[0], *columns]))

    def compute_metrics(self, results: list[np.ndarray]) -> dict[str, float]:
        rows = np.concatenate(results)
        outcome, likelihood, confidence, flagged = rows[np.isin(rows[:, 0], (Outcome.CORRECT, Outcome.UNKNOWN))].T
        familiar = outcome == Outcome.CORRECT
        check_both_kinds(familiar)
        return {
            **Ranking(likelihood, familiar).figures(),
            "confidence_auroc": Ranking(confidence, familiar).figures()["auroc"],
            "correct_boxes": int(familiar.sum()),
            "unknown_boxes": int((~familiar).sum()),
            "correct_flagged": float(flagged[familiar].mean()),
            "unknown_flagged": float(flagged[~familiar].mean()),
        }
