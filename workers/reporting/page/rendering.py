"""Turns a batch's summary into one page that loads nothing from the network.

The totals and the problems are written as HTML. The table of results is written as data, of which
table.js draws one page at a time, so that the size of the batch hardly matters to the browser.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import UTC
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from rich.filesize import decimal

from burnish.pipeline.report import Report
from burnish.workers.figures import Entry
from burnish.workers.reporting.rows import rows_of_job
from burnish.workers.reporting.spreadsheet import COLUMNS, cells_of
from burnish.workers.reporting.summary import Summary

_SCRIPTS = ("elements.js", "details.js", "chart.js", "table.js")


def render_page(summary: Summary) -> str:
    """The text of report.html."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"number": "{:,}".format, "size": decimal, "duration": _duration}
    style, script = _asset("report.css"), "".join(map(_asset, _SCRIPTS))
    converting = summary.kind == "convert"
    failed = [(job.cause, job.name) for job in summary.jobs if job.state == "failed"]
    unverified = [
        (job.figures.reason, job.name)
        for job in summary.jobs
        if converting and job.state == "done" and job.figures and not job.figures.verified
    ]
    return environment.from_string(_asset("report.html")).render(
        summary=summary,
        totals=summary.totals,
        converting=converting,
        ended=summary.ended.astimezone(UTC),
        flags=summary.options.as_flags(),
        failed=_by_cause(failed),
        unverified=_by_cause(unverified),
        has_variants=any(job.figures and job.figures.variants for job in summary.jobs),
        table={"columns": COLUMNS, "rows": [row for job in summary.jobs for row in _rows(job, converting)]},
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


def _rows(job: Entry, converting: bool) -> Iterator[dict[str, Any]]:
    for row in rows_of_job(job, converting=converting):
        fields = asdict(row) | {
            "bytes_saved": row.bytes_saved,
            "attempts": job.attempts,
            "cells": cells_of(row),
        }
        if job.report and row.variant is None:
            fields["details"] = _details(job.report)
        yield {name: value for name, value in fields.items() if value is not None}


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
        "flags": report.options.as_flags(),
        "latency": report.latency and report.latency.ratio,
    }
