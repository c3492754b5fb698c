"""`burnish compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import terminal
from burnish.cli.flags import JsonFlag, with_conversion_options
from burnish.cli.fleet_flags import MemoryLimitFlag, TimeLimitFlag
from burnish.pipeline.file_names import typed_path
from burnish.pipeline.options import Options
from burnish.pipeline.report.verification import COMPARISON_OPTIONS, Comparison, ValueDifference

_STYLES = {"verified": "green", "unverified": "yellow", "mismatch": "red"}
_HELPS = {
    "input_shapes": "Compare only on this shape of an input, as when B has it pinned.",
    "dims": "Compare only on this size of a named dimension.",
    "fp16": "B was converted to float16: judge it with float16's rounding and tolerance.",
    "freeze_initializers": "B no longer lets callers override the weights that A lists as inputs.",
}


@partial(with_conversion_options, only=COMPARISON_OPTIONS, helps=_HELPS)
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The reference model.", readable=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help="The model to check against it.", readable=False)],
    options: Options,
    time_limit: TimeLimitFlag = None,
    memory_limit: MemoryLimitFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify that model B computes what model A does, and exit with 0 only if it does."""
    from burnish.cli.supervision import supervised

    def work() -> Comparison:
        from burnish.pipeline.driver.comparing import compare_files

        return compare_files(typed_path(a), typed_path(b), options)

    comparison = supervised(work, time_limit, memory_limit)
    if as_json:
        terminal.print_json(comparison)
    else:
        _show(comparison)
    if comparison.status != "verified":
        raise typer.Exit(1)


def _show(comparison: Comparison) -> None:
    if comparison.outputs:
        headings = ("Output", "Agrees", "Difference", "Relative", "Worst on")
        terminal.print_table(headings, map(_row, comparison.outputs), right=headings[2:4])
        terminal.say("")
    summary = comparison.reason or f"the outputs agree on {comparison.runs} input sets"
    terminal.say(f"{comparison.status.capitalize()}: {summary}", _STYLES[comparison.status])
    if first := comparison.first_difference:
        terminal.say(f"The first value that differs: {first.name!r} {first.description}")
    for note in comparison.notes:
        terminal.say(f"Note: {note}")


def _row(output: ValueDifference) -> tuple[str, ...]:
    numbers = (
        "" if each is None else f"{each:.2g}" for each in (output.max_difference, output.relative_difference)
    )
    identical = output.agrees and not output.max_difference
    return (output.name, "yes" if output.agrees else "no", *numbers, "" if identical else output.inputs)
