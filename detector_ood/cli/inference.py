"""The commands that run a detector: `predict` and `extract`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detector_ood.cli.options import (
    DETECTOR_HELP,
    BatchSize,
    ClassNames,
    Device,
    MinConfidence,
    Rate,
    Rename,
    SkipMissing,
    Split,
    comma_list,
)
from detector_ood.core.defaults import ALTERED_IMAGES, DEFAULT_RATE, MIN_CONFIDENCE

DEMO_DETECTOR = "facebook/detr-resnet-50"


def predict(
    images: Annotated[
        list[Path] | None, Argument(help="Images, videos, folders, or a camera's number. Default: a few sample photos.")
    ] = None,
    detector: Annotated[str, Option("--detector", "-d", help=DETECTOR_HELP)] = DEMO_DETECTOR,
    flow: Annotated[Path | None, Option(help="A head's checkpoint. One for DETR ships with the package.")] = None,
    out: Annotated[Path, Option("--out", "-o", help="The folder for pictures and predictions.json.")] = Path(
        "runs/predict"
    ),
    min_confidence: Annotated[float, Option(min=0, max=1, help="Leave out weaker boxes.")] = 0.5,
    false_alarm_rate: Rate = DEFAULT_RATE,
    device: Device = None,
) -> None:
    """Mark each box of some photos, or each object of a video, familiar or unknown."""
    from detector_ood.cli.predict import predict_files, sample_photos

    predict_files(images or sample_photos(), detector, flow, out, min_confidence, false_alarm_rate, device)


def extract(
    data: Annotated[Path, Argument(help="A data set: COCO, VOC, YOLO, plain images, or an MMDetection config.")],
    detector: Annotated[str, Option("--detector", "-d", help=DETECTOR_HELP)],
    out: Annotated[Path, Option("--out", "-o", help="The folder for the records.")],
    split: Split = None,
    views: Annotated[str | None, Option(help="With commas between. Default: all of the detector's own.")] = None,
    recipe: Annotated[str | None, Option(help="Also extract this recipe's views, such as those of `words`.")] = None,
    unfamiliar: Annotated[
        bool, Option("--unfamiliar", help="The data may have none of the detector's classes.")
    ] = False,
    min_confidence: MinConfidence = MIN_CONFIDENCE,
    altered_images: Annotated[
        int | None,
        Option(min=0, help=f"Images to run again, blurred or the like. Default: {ALTERED_IMAGES} of data to fit on."),
    ] = None,
    class_names: ClassNames = None,
    rename: Rename = None,
    skip_missing: SkipMissing = False,
    batch_size: BatchSize = 1,
    device: Device = None,
) -> None:
    """Run a detector once, and keep records to fit and evaluate on.

    Run it again to resume. Under torchrun, the processes share the work.
    """
    from detector_ood.api.extract import wanted_for
    from detector_ood.api.extraction import Extraction
    from detector_ood.cli.sources import Sources

    sources = Sources(detector, class_names, rename, device, skip_missing)
    dataset = sources.dataset(data, split)
    wanted = wanted_for(
        sources.adapter, split, comma_list(views) if views else None, recipe, altered_images, unfamiliar
    )
    wanted = replace(wanted, class_names=sources.class_names(), min_confidence=min_confidence)
    plan = Extraction.plan(sources.adapter, dataset, None, wanted)
    print(f"Records of {len(dataset):,} images are in {out}: {plan.run(out, batch_size).summary()}.")
