"""A stored result: a model, its side files, and the report that marks it complete."""

from pathlib import Path

from pydantic import ValidationError

from burnish.pipeline.file_names import REPORT_SUFFIX
from burnish.pipeline.report import Report
from burnish.workers.storage.place import Place


def report_place(result: Place) -> Place:
    return result.parent / (result.name + REPORT_SUFFIX)


def read_report(result: Place) -> Report | None:
    """None if there is no report that this release can read."""
    try:
        return Report.model_validate_json(report_place(result).read())
    except (FileNotFoundError, ValidationError):
        return None


def is_whole(result: Place, report: Report) -> bool:
    sizes = [place.size() for place in (result, *(result.parent / name for name in report.result.side_files))]
    return None not in sizes and sum(filter(None, sizes)) == report.result.bytes


def store(made: Path, report: Report, result: Place) -> None:
    """Move a result from where it was made, in an order that leaves no report beside another's model.

    An earlier result's side files stay: they are named by their contents, so other models may share them.
    """
    for name in report.result.side_files:
        (result.parent / name).receive(made.parent / name)
    earlier = read_report(result)
    if earlier and earlier.result.digest != report.result.digest:
        report_place(result).remove()
    result.receive(made)
    report_place(result).receive(made.with_name(made.name + REPORT_SUFFIX))
