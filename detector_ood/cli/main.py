"""The command's entry point."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence

import typer

from detector_ood.cli import experiments, field, heads, inference
from detector_ood.core.errors import OODError, printable

app = typer.Typer(
    help="For every box of an object detector: has the detector seen such a thing before?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "predict": inference.predict,
    "extract": inference.extract,
    "fit": heads.fit,
    "calibrate": heads.calibrate,
    "discover": field.discover,
    "teach": field.teach,
    "eval": experiments.evaluate,
    "info": heads.info,
    "export": heads.export,
    "split": experiments.split,
    "toy": experiments.toy,
    "tsne": experiments.tsne,
    "ablate": experiments.ablate,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


class _Once(logging.Filter):
    """A table of many fits would repeat the same note for each."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.shown
        self.shown.add(record.getMessage())
        return is_new


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a character must not cost a finished run
    notes = logging.StreamHandler()
    notes.addFilter(_Once())
    logging.basicConfig(format="Note: %(message)s", handlers=[notes])
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(arguments, prog_name="detector-ood")
    except (OODError, OSError) as error:
        sys.exit(f"Error: {printable(error)}")
