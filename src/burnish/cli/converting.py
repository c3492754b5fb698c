"""The commands that write one result in this process: `optimize` and `sort`."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import terminal
from burnish.cli.flags import DeviceFlag, JsonFlag, OrderFlag, with_conversion_options
from burnish.pipeline.errors import BadInputError
from burnish.pipeline.file_names import REPORT_SUFFIX
from burnish.pipeline.options import Options
from burnish.pipeline.report import Report, Verification

Target = Annotated[
    str, typer.Argument(metavar="OUT", help="The file or folder to write to; the report goes to OUT.json.")
]


@with_conversion_options
def optimize(
    source: Annotated[str, typer.Argument(metavar="IN", help="An .onnx model.")],
    out: Target,
    options: Options,
    device: DeviceFlag = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Optimize one model in this process, with no queue."""
    from burnish.pipeline.driver.local_files import convert_file

    target = _target_file(source, out)
    report = convert_file(Path(source), target, options, device=device)
    _show(report, target, as_json)


def sort(
    source: Annotated[str, typer.Argument(metavar="IN", help="An .onnx model or an .npz edge list.")],
    out: Target,
    order: OrderFlag = "keep",
    device: DeviceFlag = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Sort a model or an edge list, and change nothing else."""
    from burnish.pipeline.driver.sorting import sort_file

    target = _target_file(source, out)
    report = sort_file(Path(source), target, Options(order=order), device=device)
    _show(report, target, as_json)


def _target_file(source: str, out: str) -> Path:
    """As with `cp`, a folder receives the file under its own name."""
    if "://" in source or "://" in out or Path(source).is_dir():
        raise BadInputError("IN and OUT must be local files; `burnish run` takes folders and object stores")
    target = Path(out)
    return target / Path(source).name if out.endswith("/") or target.is_dir() else target


def _show(report: Report, target: Path, as_json: bool) -> None:
    for warning in report.warnings:
        terminal.warn(warning)
    if as_json:
        terminal.print_json(report)
        return
    for rewrite in report.explanation:
        terminal.say(f"{rewrite.pass_name}: {rewrite.node}: {rewrite.what} ({rewrite.why})")
    if report.kind == "convert":
        _show_conversion(report)
    else:
        nodes, sorting = report.result.nodes, report.sort
        terminal.say(f"Nodes: {nodes:,}, levels: {sorting.levels:,}, widest level: {sorting.widest_level:,}")
        terminal.say(f"Sorted on {sorting.device}: {sorting.reason}")
    terminal.say(f"Wrote {target} and {target.name}{REPORT_SUFFIX}")


def _show_conversion(report: Report) -> None:
    before, after = report.source, report.result
    rows = [
        (operator, f"{before.operators.get(operator, 0):,}", f"{after.operators.get(operator, 0):,}")
        for operator in sorted(before.operators | after.operators)
        if before.operators.get(operator) != after.operators.get(operator)
    ]
    rows.append(("All nodes", f"{before.nodes:,}", f"{after.nodes:,}"))
    rows.append(("Size", terminal.size(before.bytes), terminal.size(after.bytes)))
    terminal.print_table(("", "Before", "After"), rows, right=("Before", "After"))
    terminal.say("")
    _show_verification(report.verification)


def _show_verification(verification: Verification) -> None:
    if verification.status == "verified":
        terminal.say(f"Verified: the largest difference is {verification.max_difference or 0:.2g}", "green")
    else:
        terminal.say(f"Unverified: {verification.reason}", "yellow")
