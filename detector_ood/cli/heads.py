"""The commands that make, change and show a head."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detector_ood.cli.options import (
    DETECTOR_HELP,
    BatchSize,
    ClassNames,
    Data,
    Detector,
    Device,
    Head,
    MinConfidence,
    Rate,
    RecipeName,
    Rename,
    Settings,
    SkipMissing,
    Split,
    check_output,
    pairs,
    show,
)
from detector_ood.core.defaults import DEFAULT_RATE, MIN_CONFIDENCE
from detector_ood.core.errors import OODError, require
from detector_ood.core.files import refuse_overwriting
from detector_ood.core.outputs import GRAPH, HEAD

Checkpoint = Annotated[Path, Option("--out", "-o", help="The checkpoint to write.")]


def fit(
    data: Data,
    detector: Detector = None,
    out: Checkpoint = Path("flow.safetensors"),
    split: Split = None,
    recipe: RecipeName = "default",
    settings: Settings = None,
    unknowns: Annotated[Path | None, Option(help="A few images or records of unknowns, to teach the head.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    min_confidence: MinConfidence = MIN_CONFIDENCE,
    class_names: ClassNames = None,
    rename: Rename = None,
    skip_missing: SkipMissing = False,
    batch_size: BatchSize = 1,
    device: Device = None,
) -> None:
    """Fit a head on a detector's familiar boxes (split: train)."""
    from detector_ood.api.fit import fit_ood
    from detector_ood.api.sources import TRAIN_SPLITS
    from detector_ood.cli.sources import Sources
    from detector_ood.core.recipe import load_recipe
    from detector_ood.reports.tables import head_tables

    check_output(out, HEAD, ".safetensors")
    sources, chosen = Sources(detector, class_names, rename, device, skip_missing), load_recipe(recipe, settings or ())
    dataset = None if sources.are_records(data, split) else sources.dataset(data, split, TRAIN_SPLITS)
    examples = sources.later(unknowns, None, (), chosen.views, chosen.encoder, unfamiliar=True)() if unknowns else None
    if dataset is None:
        head = fit_ood(data, recipe=chosen, unknowns=examples, seed=seed)
    else:
        names = sources.class_names()
        head = fit_ood(
            sources.adapter,
            dataset,
            None,
            names,
            chosen,
            unknowns=examples,
            seed=seed,
            batch_size=batch_size,
            min_confidence=min_confidence,
        )
    head.save(out)
    show(*head_tables(head.info, head.score, head.taught))
    print(f"\nThe head is in {out}")


def calibrate(
    checkpoint: Head,
    data: Data,
    out: Checkpoint,
    detector: Detector = None,
    split: Split = None,
    rename: Rename = None,
    skip_missing: SkipMissing = False,
    device: Device = None,
) -> None:
    """Reset a head's false-alarm rate from familiar images of a new site."""
    from detector_ood.api.head import OODHead
    from detector_ood.cli.sources import Sources
    from detector_ood.reports.tables import head_tables

    check_output(out, HEAD, ".safetensors")
    refuse_overwriting([out], [checkpoint])
    head, sources = OODHead.load(checkpoint), Sources(detector, None, rename, device, skip_missing)
    if sources.are_records(data, split):
        head.calibrate(data)
    else:
        dataset = sources.dataset(data, split, ("val",))
        head.calibrate(sources.adapter, dataset)
    head.save(out)
    show(*head_tables(head.info, head.score, head.taught))
    print(f"\nThe head is in {out}")


def info(path: Annotated[Path, Argument(help="A head's checkpoint, or a folder of records.")]) -> None:
    """Show what a head or a folder of records holds."""
    from detector_ood.api.head import OODHead
    from detector_ood.core.errors import printable
    from detector_ood.records.store import RecordStore
    from detector_ood.reports.tables import head_tables

    if path.is_dir():
        store = RecordStore.open(path)
        print(printable(f"Records of {store.manifest.detector.name}: {store.summary()}."))
    else:
        head = OODHead.load(path)
        show(*head_tables(head.info, head.score, head.taught))


def export(
    checkpoint: Head,
    out: Annotated[Path, Option("--out", "-o", help="The ONNX file to write.")] = Path("flow.onnx"),
    detector: Annotated[
        str | None, Option("--detector", "-d", help=f"{DETECTOR_HELP} Without it, the head alone.")
    ] = None,
    example: Annotated[Path | None, Option(help="A photo to trace and check the detector with.")] = None,
    from_maps: Annotated[bool, Option("--from-maps", help="The graph takes the detector's feature maps.")] = False,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A YOLO's conf, iou or max_det.")
    ] = None,
    false_alarm_rate: Rate = DEFAULT_RATE,
) -> None:
    """Write a detector with its head, or a head alone, as one ONNX file."""
    from detector_ood.api.head import OODHead
    from detector_ood.api.wrap import wrap_with_ood
    from detector_ood.cli.detectors import load_detector
    from detector_ood.data import read_image

    check_output(out, GRAPH, ".onnx")
    head, picture = OODHead.load(checkpoint), example and read_image(example)
    try:
        numbers = {key: (int if key == "max_det" else float)(text) for key, text in pairs(settings or []).items()}
    except ValueError as error:
        raise OODError(f"A setting should be a number, as in conf=0.3 ({error}).") from error
    if detector:
        wrap_with_ood(load_detector(detector, "cpu")[0], head, false_alarm_rate).export_onnx(
            out, picture, from_maps=from_maps, **numbers
        )
    elif example or from_maps or settings:
        raise OODError("--example, --from-maps and --set need the detector (--detector).")
    else:
        head.export_onnx(out, false_alarm_rate)
    inputs = require("onnx").load(out).graph.input
    shapes = (
        f"{each.name} ({', '.join(axis.dim_param or str(axis.dim_value) for axis in each.type.tensor_type.shape.dim)})"
        for each in inputs
    )
    print(f"Wrote {out}. Its inputs: {', '.join(shapes)}.")
