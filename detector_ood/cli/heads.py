"""The commands that make, change and show a head."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detector_ood.cli.options import (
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
    show,
)
from detector_ood.core.defaults import DEFAULT_RATE, MIN_CONFIDENCE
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
    false_alarm_rate: Rate = DEFAULT_RATE,
) -> None:
    """Write a head and its calibration as one ONNX file."""
    from detector_ood.api.head import OODHead

    check_output(out, GRAPH, ".onnx")
    refuse_overwriting([out], [checkpoint])
    head = OODHead.load(checkpoint)
    head.export_onnx(out, false_alarm_rate)
    inputs = ", ".join(f"{name} (N, {size})" for name, size in head.info.view_sizes.items())
    print(f"Wrote {out}. Its inputs: {inputs}, labels (N).")
