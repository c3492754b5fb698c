"""Summaries of batches that never ran."""

from datetime import UTC, datetime, timedelta

from burnish.pipeline.options import Options
from burnish.pipeline.report import Contents, Report, Sorting, Verification
from burnish.workers.figures import Entry, Figures, VariantFigures
from burnish.workers.reporting.summary import Summary, Totals


def done(
    name,
    before=100,
    after=40,
    *,
    reason=None,
    operator="Reshape",
    warnings=(),
    with_report=True,
    variants=(),
    side_files=(),
    **entry,
):
    status = "unverified" if reason else "verified"
    report = Report(
        kind="convert",
        options=Options(),
        source=Contents(
            digest="0", bytes=2_500_000, nodes=before, operators={operator: before - 5, "Cast": 5}
        ),
        result=Contents(
            digest="1",
            bytes=900,
            nodes=after,
            side_files=side_files,
            operators={operator: after - 1, "Gelu": 1},
        ),
        changed=True,
        rewrites={"fold_constants": 7, "merge_reshapes": 12},
        verification=Verification(status=status, reason=reason, max_difference=None if reason else 2.4e-7),
        sort=Sorting(device="cpu", reason="a small graph", levels=3, widest_level=8, widths=(2, 8, 4)),
        seconds={"read": 0.01, "optimize": 0.24},
        warnings=warnings,
    )
    figures = Figures.of(report, variants)
    fields = {"source": name, "state": "done", "report": report if with_report else None} | entry
    return Entry(name=name, figures=figures, **fields)


def variant(name, kind, size, error):
    return VariantFigures(variant=kind, name=name, nodes=50, bytes=size, error=error, seconds=2)


def failed(name, cause):
    return Entry(name=name, source=name, state="failed", attempts=3, cause=cause)


def summary_of(jobs, **fields):
    created = datetime(2026, 3, 1, 12, tzinfo=UTC)
    defaults = {"batch": "b1", "kind": "convert", "destination": "s3://models/small", "options": Options()}
    return Summary(
        **defaults | fields,
        created=created,
        ended=created + timedelta(seconds=135),
        totals=Totals.of(jobs),
        jobs=jobs,
    )


MIXED = [
    done("m9.onnx", 1000, 90),
    done("m10.onnx", 200, 150),
    Entry(name="stopped.onnx", source="stopped.onnx", state="cancelled"),
    done("vendor.onnx", 30, 30, reason="no kernel for com.acme.Fold"),
    failed("wrecked.onnx", "the file is cut short\nat byte 1081"),
]


WITH_VARIANTS = [
    done(
        "text/bert.onnx",
        side_files=("0a1b.data",),
        variants=[
            variant("text/bert_int8.onnx", "int8", 625_000, 0.052),
            variant("text/bert_fp16.onnx", "fp16", 1_250_000, 0.0011),
        ],
    ),
    done("a/rather/long/path/to/a/model/with_a_long_name_that_has_no_spaces_at_all.onnx", skipped=True),
    failed("wrecked.onnx", "the file is cut short\nat byte 1081"),
]
