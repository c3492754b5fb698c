"""What a summary says of each job."""

from collections.abc import Iterable
from typing import Literal, Self

from burnish.pipeline.options import Variant
from burnish.pipeline.report import Report
from burnish.pipeline.report.record import Record


class VariantFigures(Record):
    """A variant's report in one table row."""

    variant: Variant
    name: str
    """The variant's path under the destination."""
    nodes: int
    bytes: int
    side_files: tuple[str, ...] = ()
    report_name: str | None = None
    error: float | None = None
    """None if the model could not be run."""
    seconds: float
    skipped: bool = False

    @classmethod
    def of(
        cls,
        variant: Variant,
        name: str,
        report: Report,
        *,
        report_name: str | None = None,
        skipped: bool = False,
    ) -> Self:
        return cls(
            variant=variant,
            name=name,
            nodes=report.result.nodes,
            bytes=report.result.bytes,
            side_files=report.result.side_files,
            report_name=report_name,
            error=report.fidelity.error if report.fidelity else None,
            seconds=round(sum(report.seconds.values()), 4),
            skipped=skipped,
        )


class Figures(Record):
    """A report in one table row."""

    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    verified: bool
    reason: str | None = None
    """Why it is unverified."""
    lost_verification: bool = False
    """It is unverified, and has replaced a result that was verified."""
    device: str
    seconds: float
    side_files: tuple[str, ...] = ()
    report_name: str | None = None
    """The file name of its report; None in format 1, where it is always NAME.json."""
    variants: tuple[VariantFigures, ...] = ()

    @classmethod
    def of(
        cls, report: Report, variants: Iterable[VariantFigures] = (), *, report_name: str | None = None
    ) -> Self:
        return cls(
            nodes_before=report.source.nodes,
            nodes_after=report.result.nodes,
            bytes_before=report.source.bytes,
            bytes_after=report.result.bytes,
            verified=report.verification.status == "verified",
            reason=report.verification.reason,
            device=report.sort.device,
            seconds=round(sum(report.seconds.values()), 4),
            side_files=report.result.side_files,
            report_name=report_name,
            variants=tuple(variants),
        )


class Entry(Record):
    """How one job ended."""

    name: str
    """The result's path under the destination."""
    source: str
    """A URL, or in a summary the path relative to the local folder that the user named."""
    state: Literal["done", "failed", "cancelled"]
    skipped: bool = False
    """Done without work: the stored result was up to date."""
    attempts: int = 0
    cause: str | None = None
    """Why it failed; may run over several lines."""
    figures: Figures | None = None
    """Present when it is done, and when only a variant has failed."""
    report: Report | None = None
    """Without its explanation, for at most MOST_REPORTS jobs, the unverified ones first."""
