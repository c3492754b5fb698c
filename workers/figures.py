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
    error: float | None
    seconds: float
    skipped: bool = False

    @classmethod
    def of(cls, variant: Variant, name: str, report: Report, *, skipped: bool = False) -> Self:
        return cls(
            variant=variant,
            name=name,
            nodes=report.result.nodes,
            bytes=report.result.bytes,
            side_files=report.result.side_files,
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
    device: str
    seconds: float
    variants: tuple[VariantFigures, ...] = ()

    @classmethod
    def of(cls, report: Report, variants: Iterable[VariantFigures] = ()) -> Self:
        return cls(
            nodes_before=report.source.nodes,
            nodes_after=report.result.nodes,
            bytes_before=report.source.bytes,
            bytes_after=report.result.bytes,
            verified=report.verification.status == "verified",
            reason=report.verification.reason,
            device=report.sort.device,
            seconds=round(sum(report.seconds.values()), 4),
            variants=tuple(variants),
        )


class Entry(Record):
    """How one job ended."""

    name: str
    """The result's path under the destination."""
    source: str
    state: Literal["done", "failed", "cancelled"]
    skipped: bool = False
    """Done without work: the stored result was up to date."""
    attempts: int = 0
    cause: str | None = None
    """Why it failed; may run over several lines."""
    figures: Figures | None = None
    """Present when it is done."""
    report: Report | None = None
    """Without its explanation, for at most MOST_REPORTS jobs, the unverified ones first."""
