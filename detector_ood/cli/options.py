"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from detector_ood.core.errors import OODError
from detector_ood.core.outputs import Kind

if TYPE_CHECKING:
    from detector_ood.reports.tables import Table

DETECTOR_HELP = "A Hugging Face name, Ultralytics' best.pt, file.py:function, or MMDetection's config.py:weights.pth."
Detector = Annotated[str | None, Option("--detector", "-d", help=f"{DETECTOR_HELP} Not needed with records.")]
Data = Annotated[Path, Argument(help="A data set (COCO, VOC, YOLO, or plain images), or a folder of records.")]
Head = Annotated[Path, Argument(help="A head's checkpoint.")]
Split = Annotated[str | None, Option(help="Which split of the data set to read.")]
ClassNames = Annotated[
    str | None,
    Option(help="The detector's labels in order, with commas between. Default: its own, or CLASSES in its file."),
]
Rename = Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Call a class of the data as the detector does.")]
Device = Annotated[str | None, Option(help="Where the detector runs. Default: a GPU if there is one.")]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Leave out listed images that are not there.")]
BatchSize = Annotated[int, Option(min=1, help="Images a batch.")]
MinConfidence = Annotated[float, Option(help="Weaker boxes are not fitted on, and will not be judged.")]
Rate = Annotated[float, Option("--false-alarm-rate", help="The share of familiar boxes that may be flagged.")]
RecipeName = Annotated[
    str, Option("--recipe", help="A recipe's name (default, words, encoder, paper, ...) or YAML file.")
]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the recipe: flow.beta=10.")]
Seeds = Annotated[int, Option(min=1, help="How many times to fit each method.")]


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def pairs(items: list[str]) -> dict[str, str]:
    if odd := [item for item in items if "=" not in item]:
        raise OODError(f"{odd[0]!r} should be two names with = between.")
    return dict(item.split("=", 1) for item in items)


def show(*tables: "Table") -> None:
    from detector_ood.reports.terminal import as_text

    print(as_text(tables))


def check_output(path: Path | None, kind: Kind, *suffixes: str) -> None:
    """Refuse, before the work and not after it, an output that cannot be written or whose name suggests a slip."""
    if path is not None:
        if path.suffix.lower() not in suffixes:
            raise OODError(f"The output {path} should end in {suffixes[0]}.")
        kind.check(path)
