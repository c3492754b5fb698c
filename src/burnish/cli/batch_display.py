"""How batches look in the terminal: a bar while they run, and a table when they have ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer

from burnish.cli import terminal
from burnish.workers.figures import Entry
from burnish.workers.records import BATCHES_FOLDER, PAGE_FILE, Kind
from burnish.workers.reporting.summary import Totals
from burnish.workers.status import Status

_MOST_ROWS = 200
_MOST_CAUSES = 50
_FIGURES = ("Nodes", "after", "Size", "after")


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how many are completed, out of how many. A pipe gets no bar."""
    if not terminal.stderr.is_terminal:
        yield lambda completed, total: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=terminal.stderr, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def ended_jobs(status: Status) -> int:
    return status.done + status.failed + status.cancelled


def show_status(status: Status, as_json: bool) -> None:
    if as_json:
        terminal.print_json(status)
    else:
        terminal.say(f"Batch {status.batch}, {status.state}: {counts(status)}")
        terminal.say(f"Destination: {status.destination}")
    _warn_of_gaps(status)


def show_ending(status: Status, entries: Sequence[Entry], as_json: bool) -> None:
    """Tell how a batch has ended, and exit with status 1 unless all went well."""
    entries = sorted(entries, key=lambda entry: entry.name)
    if as_json:
        terminal.print_json(status)
    else:
        _show_table(entries, status.kind)
    failures = [entry for entry in entries if entry.state == "failed"]
    for entry in failures[:_MOST_CAUSES]:
        terminal.error(f"{terminal.printable(entry.name)}: {entry.cause}")
    if len(failures) > _MOST_CAUSES:
        terminal.error(f"{len(failures) - _MOST_CAUSES:,} more failures are in the report")
    _warn_of_gaps(status)
    if not as_json:
        terminal.say(counts(status))
        if status.summary_error is None:
            terminal.say(f"Report: {status.destination}/{BATCHES_FOLDER}/{status.batch}/{PAGE_FILE}")
    if not status.succeeded:
        raise typer.Exit(1)


def counts(status: Status) -> str:
    def listed(**numbers: int) -> list[str]:
        return [f"{number:,} {name.replace('_', ' ')}" for name, number in numbers.items() if number]

    kinds = [] if status.kind == "sort" else listed(verified=status.verified, unverified=status.unverified)
    kinds += listed(already_up_to_date=status.skipped)
    done = f"{status.done:,} of {status.total:,} done" + (f" ({', '.join(kinds)})" if kinds else "")
    others = listed(
        failed=status.failed,
        cancelled=status.cancelled,
        running=status.running,
        queued=status.queued,
        never_queued=status.never_queued,
    )
    return ", ".join([done, *others])


def _warn_of_gaps(status: Status) -> None:
    if status.never_queued:
        terminal.warn(
            f"the submission stopped half way, and {status.never_queued:,} sources were never queued; "
            "submit again to convert them"
        )
    if status.summary_error:
        terminal.error(f"the summary was not stored: {status.summary_error}")


def _show_table(entries: Sequence[Entry], kind: Kind) -> None:
    rows: list[Sequence[object]] = [_row(each, kind) for each in entries if len(entries) <= _MOST_ROWS]
    totals = Totals.of(entries)
    if len(rows) != 1:
        nodes, sizes = (totals.nodes_before, totals.nodes_after), (totals.bytes_before, totals.bytes_after)
        rows.append([terminal.text(cell, "bold") for cell in ("Total", *_figures(nodes, sizes), "")])
    terminal.print_table(("Model", *_FIGURES, "Result"), rows, right=_FIGURES)
    terminal.say("")


def _row(entry: Entry, kind: Kind) -> Sequence[object]:
    row = entry.figures
    if row is None:
        return (entry.name, "", "", "", "", terminal.text(entry.state, "red"))
    result = "sorted" if kind == "sort" else "verified" if row.verified else "unverified"
    style = "yellow" if result == "unverified" else "green"
    figures = _figures((row.nodes_before, row.nodes_after), (row.bytes_before, row.bytes_after))
    return (entry.name, *figures, terminal.text(result + (", up to date" if entry.skipped else ""), style))


def _figures(nodes: Sequence[int], sizes: Sequence[int]) -> list[str]:
    return [*(f"{count:,}" for count in nodes), *map(terminal.size, sizes)]
