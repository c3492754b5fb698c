"""Printing. Names come from users' files, so none of it is read as markup or as a terminal command."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

# A pipe has no width, and a name that is folded across lines cannot be searched for.
_PIPE_WIDTH = 10_000


def printable(value: object) -> str:
    """`value` as one line, with control characters and undecodable bytes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def say(line: str, style: str = "") -> None:
    """Print a line of the command's result."""
    stdout.print(text(line, style), soft_wrap=True)


def note(line: str) -> None:
    """Print a line about the command's progress."""
    stderr.print(text(line), soft_wrap=True)


def warn(message: str) -> None:
    _labelled("warning", "bold yellow", message)


def error(message: str) -> None:
    _labelled("error", "bold red", message)


def _labelled(label: str, style: str, message: str) -> None:
    # Further lines are indented, so that a name with a line break cannot pose as a message of its own.
    lines = "\n  ".join(printable(line) for line in message.rstrip().split("\n"))
    stderr.print(Text.assemble((f"{label}: ", style), lines), soft_wrap=True)


def print_json(record: BaseModel | Mapping[str, Any]) -> None:
    """Print what `--json` asks for."""
    fields = record.model_dump(mode="json") if isinstance(record, BaseModel) else record
    print(json.dumps(fields, indent=2), flush=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()
) -> None:
    """Print a table. The columns named in `right` are set to the right; a `text` cell keeps its style."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(text(heading), justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    console = stdout if stdout.is_terminal else Console(width=_PIPE_WIDTH)
    console.print(table)


def size(byte_count: int) -> str:
    return decimal(byte_count)


def relative_error(error: float | None) -> str:
    if error is None:
        return "not measured"
    return f"{error:.1%}" if error >= 0.01 else f"{100 * error:.2g}%"
