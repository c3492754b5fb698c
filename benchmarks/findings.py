"""What a part has to show, and how its figures are written."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.processes import Timing

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True)
class Target:
    claim: str
    met: bool


@dataclass(frozen=True)
class Chart:
    """Ratios, as bars to either side of 1."""

    title: str
    ratios: Mapping[str, float | None]
    higher_is_better: bool


@dataclass(frozen=True)
class Findings:
    blocks: list[str]
    """Markdown tables and paragraphs."""
    targets: list[Target] = field(default_factory=list)
    charts: dict[str, Chart] = field(default_factory=dict)


def table(rows: Sequence[Mapping[str, object]], text_columns: int = 1) -> str:
    """The first row's keys are the headings."""
    headings = list(rows[0])
    rule = ["---" if at < text_columns else "---:" for at in range(len(headings))]
    lines = [headings, rule, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rounded(number: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{number:,.{max(0, 2 - math.floor(math.log10(number)))}f}" if number > 0 else "0"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{rounded(seconds)} s" if seconds >= 1 else f"{rounded(seconds * 1e3)} ms"


def taken(timing: Timing) -> str:
    return duration(timing.seconds) or (str(timing.failure) if timing.cut_at else "failed")


def mebibytes(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"


def count(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


def ratio(dividend: float | None, divisor: float | None) -> float | None:
    return dividend / divisor if dividend and divisor else None


def times(factor: float | None, *, loss: bool = False) -> str:
    text = "" if factor is None else f"{rounded(factor)}x"
    return f"**{text}**" if text and loss else text


def speed_up(ours: Timing, theirs: Timing) -> float | None:
    """Against a peer that was cut off, the least that it can be."""
    return ratio(theirs.seconds or theirs.cut_at, ours.seconds)


def speed_up_text(ours: Timing, theirs: Timing) -> str:
    factor = speed_up(ours, theirs)
    return f"{'over ' if theirs.cut_at else ''}{times(factor, loss=factor < 1)}" if factor else ""


def at_least(figure: float | None, least: float) -> bool:
    return figure is not None and figure >= least


def at_most(figure: float | None, most: float) -> bool:
    return figure is not None and figure <= most


def failures(timings: Iterable[tuple[str, Timing]]) -> list[str]:
    """A list of what failed for a reason other than the time limit, if anything did."""
    failed = [(what, timing.failure) for what, timing in timings if timing.failure and not timing.cut_at]
    return ["\n".join(f"- {what}: `{why.replace('`', '')}`" for what, why in failed)] if failed else []
