"""Tables on a terminal."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from detector_ood.core.errors import printable
from detector_ood.reports.tables import Table

_WIDTH = 118  # fixed, so that a narrow terminal or a pipe never cuts a figure short


def as_text(tables: Iterable[Table]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_WIDTH, highlight=False, color_system=None)
    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, show_header=bool(table.header), show_edge=False, pad_edge=False)
        for column, title in enumerate(table.header or table.rows[0]):
            drawn.add_column(Text(title), justify="right" if column and table.header else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(printable(table.title)), Text(), drawn, sep="\n")
        console.print(Text(f"\n{printable(table.note)}\n" if table.note else ""))
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))
