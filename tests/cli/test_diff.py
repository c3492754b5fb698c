"""`burnish diff`."""

import json
from pathlib import Path

import pytest

from tests.page.summaries import done, failed, summary_of, variant
from tests.tools import ROOT


def with_int8(size=1000, error=0.05):
    return done("a.onnx", variants=[variant("a_int8.onnx", "int8", size, error)])


def store(folder, *jobs):
    Path(folder).mkdir()
    Path(folder, "summary.json").write_text(summary_of(jobs).model_dump_json())
    return folder


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (done("a.onnx"), done("a.onnx", reason="no inputs"), "was verified, is unverified: no inputs"),
        (done("a.onnx", reason="no inputs"), failed("a.onnx", "cut short"), "is failed: cut short"),
        (with_int8(), with_int8(size=1051), "1,000 to 1,051 bytes"),
        (with_int8(), with_int8(error=0.056), "error 0.05 to 0.056"),
        (with_int8(), with_int8(error=None), "can no longer be measured"),
    ],
)
def test_a_model_that_got_worse_is_named(burnish, old, new, told):
    assert told in burnish("diff", store("old", old), store("new", new), status=1).stdout
    assert "worse " not in burnish("diff", "new/summary.json", "old/summary.json").stdout


def test_growth_within_the_thresholds_passes(burnish):
    store("old", with_int8())
    burnish("diff", "old", store("near", with_int8(size=1049, error=0.054)))
    store("far", with_int8(size=1400, error=0.09))
    burnish("diff", "old", "far", "--max-size-growth", "0.5", status=1)
    burnish("diff", "old", "far", "--max-size-growth", "0.5", "--max-error-growth", "1")


def test_added_and_removed_models_are_listed_and_pass(burnish):
    found = json.loads(
        burnish("diff", store("old", done("a.onnx")), store("new", done("b.onnx")), "--json").stdout
    )
    assert [(each["name"], each["verdict"]) for each in found["changes"]] == [
        ("a.onnx", "removed"),
        ("b.onnx", "added"),
    ]


def test_a_summary_of_the_first_release_can_be_compared(burnish):
    new = store("new", failed("hold.onnx", "gone"))
    assert "was verified" in burnish("diff", ROOT / "tests/formats/1/summary.json", new, status=1).stdout


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent", "no summary here"), (ROOT / "tests/formats/1/report.json", "not a summary")],
)
def test_what_is_no_summary_is_refused(burnish, path, cause):
    assert cause in burnish("diff", path, store("new"), status=1).stderr
