"""The commands for evaluation, and for the paper's experiments."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from detector_ood.cli.options import (
    ClassNames,
    Data,
    Detector,
    Device,
    Rate,
    RecipeName,
    Rename,
    Seeds,
    Settings,
    SkipMissing,
    Split,
    check_output,
    comma_list,
    pairs,
    show,
)
from detector_ood.core.defaults import DEFAULT_RATE, MIN_CONFIDENCE
from detector_ood.core.errors import OODError, require
from detector_ood.core.files import check_writable, refuse_overwriting
from detector_ood.core.outputs import ABLATION, FIGURES, PICTURE, REPORT, TOY_FIGURES

TrainRecords = Annotated[Path, Argument(help="Records to fit on.")]
Folder = Annotated[Path, Option("--out", "-o", help="The folder to write to.")]


def evaluate(
    data: Data,
    flow: Annotated[Path | None, Option(help="A fitted head to evaluate.")] = None,
    detector: Detector = None,
    split: Split = None,
    methods: Annotated[
        str | None,
        Option(help="What to compare with, with commas between, or `all`. Default: softmax,class_softmax,scene."),
    ] = None,
    train: Annotated[Path | None, Option(help="Records, or a data set's train split, to fit the methods on.")] = None,
    seeds: Seeds = 1,
    recipe: Annotated[str, Option(help="The recipe that the seven flow variants are built on.")] = "paper",
    settings: Settings = None,
    unfamiliar: Annotated[
        Path | None, Option(help="Images or records whose every detection counts as unknown.")
    ] = None,
    ensemble: Annotated[list[Path] | None, Option(help="Another detector's records of the test images.")] = None,
    json: Annotated[Path | None, Option(help="Write all figures to this file.")] = None,
    html: Annotated[Path | None, Option(help="Write a report with plots and crops to this file.")] = None,
    false_alarm_rate: Rate = DEFAULT_RATE,
    class_names: ClassNames = None,
    rename: Rename = None,
    skip_missing: SkipMissing = False,
    device: Device = None,
) -> None:
    """Measure how well methods tell correct boxes from unknown ones (split: test)."""
    from detector_ood.api.evaluate import encoder_needed, evaluate, views_needed
    from detector_ood.api.head import OODHead
    from detector_ood.api.sources import TRAIN_SPLITS
    from detector_ood.cli.sources import Sources
    from detector_ood.core.recipe import load_recipe
    from detector_ood.core.views import Source, from_source
    from detector_ood.records.records import Records

    check_output(json, FIGURES, ".json")
    check_output(html, REPORT, ".html", ".htm")
    refuse_overwriting([json, html], [data, flow, train, unfamiliar])
    if html:
        require("jinja2")
        require("matplotlib")
    head, names = OODHead.load(flow) if flow else None, comma_list(methods) if methods else []
    sources, variants = (
        Sources(detector, class_names, rename, device, skip_missing),
        load_recipe(recipe, settings or ()),
    )
    views = views_needed(head, names, variants, fitted=train is not None)
    encoder = (head.provenance.encoder if head else None) or encoder_needed(names)
    if head:
        head.score.calibration.check_rate(false_alarm_rate)
        sources.settled_names = head.info.class_names if head.info.detector else None
    if head and detector:
        head.provenance.check_weights(sources.fingerprint)

    def later(
        path: Path | None, split: str | None, preferred: Sequence[str], strange: bool = False
    ) -> Callable[[], Any]:
        if path is None:
            return lambda: None
        # "all" takes the encoder's view from records that have it, but does not start a second network unasked.
        wanted = {*views, *from_source(Source.PICTURE)} if "all" in names and sources.are_records(path) else views
        return sources.later(
            path, split, preferred, wanted, encoder, strange, head.info.min_confidence if head else MIN_CONFIDENCE
        )

    test, fitting = later(data, split, ("test", "val")), later(train, None, TRAIN_SPLITS)
    strange, members = later(unfamiliar, None, (), strange=True), [Records.load(each, ()) for each in ensemble or ()]
    evaluation = evaluate(
        test(),
        head,
        train=fitting(),
        methods=names or None,
        unfamiliar=strange(),
        ensemble=members,
        seeds=seeds,
        variant_recipe=variants,
        false_alarm_rate=false_alarm_rate,
    )
    print(evaluation)
    if json:
        FIGURES.write(json, evaluation.to_json())
    if html:
        REPORT.write(html, evaluation.to_html())


def split(
    data: Annotated[Path, Argument(help="A labelled data set.")],
    known: Annotated[str, Option(help="voc-os, coco-os, or the known classes with commas between.")],
    out: Folder,
    split: Split = None,
    test: Annotated[Path | None, Option(help="A test set, kept whole. Default: every image that is not dealt.")] = None,
    test_split: Annotated[str | None, Option(help="The split of --test, or of the data, to test on.")] = None,
    train_share: Annotated[float, Option(min=0, max=1, help="Of the images with only known classes.")] = 0.6,
    val_share: Annotated[float, Option(min=0, max=1, help="Of the same; with a test set, all the rest.")] = 0.2,
    seed: int = 0,
    skip_missing: SkipMissing = False,
) -> None:
    """Write an open-set split as COCO files: no unknown object in train or val."""
    from detector_ood.data import load_dataset
    from detector_ood.data.openset import PROTOCOLS, open_set_split, write_coco

    test_set = load_dataset(test or data, test_split, skip_missing=skip_missing) if test or test_split else None
    shares = {"train": train_share, "val": 1 - train_share if test_set else val_share}
    splits = open_set_split(
        load_dataset(data, split, skip_missing=skip_missing),
        PROTOCOLS.get(known) or comma_list(known),
        shares,
        test_set,
        seed,
    )
    paths = {name: out / f"instances_{name}.json" for name, part in splits.items() if part}
    if taken := [path for path in paths.values() if path.exists()]:
        raise OODError(
            f"{taken[0]} exists, and may be what a detector was trained on. Delete it, or choose another folder."
        )
    for name, path in paths.items():
        write_coco(splits[name], path)
        print(f"{path}: {len(splits[name]):,} images")


def toy(
    models: Annotated[str | None, Option(help="As architecture:variant, with commas between.")] = None,
    seeds: Seeds = 3,
    settings: Settings = None,
    out: Folder = Path("runs/toy"),
) -> None:
    """The paper's Table 1 and its figures, on three 2-D densities."""
    _prepare_for_plots(out, "toy")
    TOY_FIGURES.check(out / "toy.json")
    from detector_ood.paper.table1 import MODELS, toy_tables

    show(*toy_tables(comma_list(models) if models else MODELS, seeds, settings or [], out))


def tsne(
    train: TrainRecords,
    test: Annotated[Path | None, Argument(help="Records whose unknown boxes are drawn too.")] = None,
    recipe: RecipeName = "paper",
    out: Folder = Path("runs/tsne"),
) -> None:
    """Draw t-SNE of the logits and of the flows' latents."""
    _prepare_for_plots(out, "tsne")
    from detector_ood.core.recipe import load_recipe
    from detector_ood.paper.latents import tsne_figure
    from detector_ood.records.records import Records

    chosen = load_recipe(recipe)
    records = Records.load(train, chosen.views), Records.load(test, chosen.views) if test else None
    PICTURE.write(out / "tsne.png", tsne_figure(*records, chosen))
    print(f"Wrote {out / 'tsne.png'}")


def ablate(
    train: TrainRecords,
    test: Annotated[Path, Argument(help="Records to evaluate on.")],
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,C", help="Default: beta, sigma, T, epsilon, depth.")
    ] = None,
    recipe: RecipeName = "paper",
    settings: Settings = None,
    seeds: Seeds = 1,
    out: Folder = Path("runs/ablation"),
) -> None:
    """Vary one setting at a time, against AUROC, size and time."""
    _prepare_for_plots(out, "ablation")
    ABLATION.check(out / "ablation.json")
    from detector_ood.core.recipe import load_recipe
    from detector_ood.paper.ablation import SWEEPS, ablation_table
    from detector_ood.records.records import Records

    sweeps = {key: comma_list(values) for key, values in pairs(vary).items()} if vary else SWEEPS
    show(
        ablation_table(Records.load(train), Records.load(test), load_recipe(recipe, settings or ()), sweeps, seeds, out)
    )


def _prepare_for_plots(out: Path, name: str) -> None:
    require("matplotlib")
    check_writable(out / f"{name}.png")
    for picture in out.glob(f"{name}*.png"):
        PICTURE.check(picture)
