"""Turns a batch's summary into one page that loads nothing from the network.

The totals and the problems are written as HTML. The table of models is written as data, of which
report.js draws one page at a time, so that the size of the batch hardly matters to the browser.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from rich.filesize import decimal

from burnish.pipeline.report import Report
from burnish.workers.figures import Entry
from burnish.workers.reporting.summary import Summary


def render_page(summary: Summary) -> str:
    """The text of report.html."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"number": "{:,}".format, "size": decimal, "duration": _duration}
    style, script = _asset("report.css"), _asset("report.js")
    converting = summary.kind == "convert"
    failed = [(job.cause, job.name) for job in summary.jobs if job.state == "failed"]
    unverified = [
        (job.figures.reason, job.name)
        for job in summary.jobs
        if converting and job.figures and not job.figures.verified
    ]
    return environment.from_string(_asset("report.html")).render(
        summary=summary,
        totals=summary.totals,
        converting=converting,
        ended=summary.ended.astimezone(UTC),
        options=summary.options.model_dump(mode="json", exclude_defaults=True),
        failed=_by_cause(failed),
        unverified=_by_cause(unverified),
        rows=[_row(job, converting) for job in summary.jobs],
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_allow(style)}; script-src {_allow(script)}",
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _allow(inline: str) -> str:
    """The Content-Security-Policy source that lets this text run, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def _by_cause(problems: Iterable[tuple[str | None, str]]) -> list[tuple[str, list[str]]]:
    """Each cause with the names that share it, the commonest first."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for cause, name in problems:
        names[cause or "No cause was recorded."].append(name)
    return sorted(names.items(), key=lambda group: -len(group[1]))


def _row(job: Entry, converting: bool) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": job.name,
        "source": job.source,
        "status": job.state,
        "cause": job.cause,
        "skipped": job.skipped,
        "attempts": job.attempts,
    }
    if figures := job.figures:
        row |= figures.model_dump(exclude={"verified", "reason"})
        if converting:
            row |= {"status": "verified" if figures.verified else "unverified", "cause": figures.reason}
    if job.report:
        row["details"] = _details(job.report)
    return row


def _details(report: Report) -> dict[str, Any]:
    before, after = report.source.operators, report.result.operators
    difference = report.verification.max_difference
    # Lists, since a JavaScript object would give an operator named "__proto__" a meaning of its own.
    return {
        "operators": [(name, before.get(name, 0), after.get(name, 0)) for name in before | after],
        "rewrites": list(report.rewrites.items()),
        "stages": [(stage, round(seconds, 4)) for stage, seconds in report.seconds.items()],
        "sort": report.sort.model_dump(),
        "difference": None if difference is None else f"{difference:.2g}",
        "warnings": report.warnings,
    }
