"""A summary as a table with one row for each result, which the page, the CSV file and `diff` share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

from burnish.pipeline.file_names import REPORT_SUFFIX
from burnish.workers.figures import Entry
from burnish.workers.reporting.summary import Summary

RowStatus = Literal["failed", "unverified", "cancelled", "verified", "variant", "done"]
"""A variant is known by its error and never as verified. A sort is just done."""


@dataclass(frozen=True)
class Row:
    """A main result, a variant, or a job that has no result."""

    name: str
    source: str
    status: RowStatus
    variant: str | None = None
    skipped: bool = False
    nodes_before: int | None = None
    nodes_after: int | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    error: float | None = None
    seconds: float | None = None
    """None for a result that was up to date."""
    device: str | None = None
    side_files: tuple[str, ...] = ()
    report_name: str | None = None
    cause: str | None = None

    @property
    def bytes_saved(self) -> int | None:
        if self.bytes_before is None or self.bytes_after is None:
            return None
        return self.bytes_before - self.bytes_after


def rows_of(summary: Summary) -> list[Row]:
    return [row for job in summary.jobs for row in rows_of_job(job, converting=summary.kind == "convert")]


def rows_of_job(job: Entry, *, converting: bool) -> Iterator[Row]:
    """The main result comes first. It carries the job's failure, even if only a variant failed."""
    figures = job.figures
    if figures is None:
        yield Row(job.name, job.source, job.state, cause=job.cause)
        return
    judged = converting and job.state == "done"
    main = Row(
        job.name,
        job.source,
        ("verified" if figures.verified else "unverified") if judged else job.state,
        skipped=job.skipped,
        nodes_before=figures.nodes_before,
        nodes_after=figures.nodes_after,
        bytes_before=figures.bytes_before,
        bytes_after=figures.bytes_after,
        seconds=None if job.skipped else figures.seconds,
        device=figures.device,
        side_files=job.report.result.side_files if job.report else figures.side_files,
        report_name=figures.report_name or PurePosixPath(job.name).name + REPORT_SUFFIX,
        cause=figures.reason if judged else job.cause,
    )
    yield main
    for each in figures.variants:
        yield replace(
            main,
            name=each.name,
            status="variant",
            variant=each.variant,
            skipped=each.skipped,
            nodes_after=each.nodes,
            bytes_after=each.bytes,
            error=each.error,
            seconds=None if each.skipped else each.seconds,
            side_files=each.side_files,
            report_name=each.report_name,
            cause=None,
        )
