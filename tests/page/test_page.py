"""report.html, opened in headless Chromium."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import sync_playwright

from burnish.pipeline.options import Options
from burnish.pipeline.report import Contents, Report, Sorting, Verification
from burnish.workers.figures import Entry, Figures
from burnish.workers.reporting.page import render_page
from burnish.workers.reporting.summary import Summary, Totals
from tests.tools import require

NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


def done(name, before=100, after=40, *, reason=None, operator="Reshape", warnings=(), with_report=True):
    status = "unverified" if reason else "verified"
    report = Report(
        kind="convert",
        options=Options(),
        source=Contents(
            digest="0", bytes=2_500_000, nodes=before, operators={operator: before - 5, "Cast": 5}
        ),
        result=Contents(digest="1", bytes=900, nodes=after, operators={operator: after - 1, "Gelu": 1}),
        changed=True,
        rewrites={"fold_constants": 7, "merge_reshapes": 12},
        verification=Verification(status=status, reason=reason, max_difference=None if reason else 2.4e-7),
        sort=Sorting(device="cpu", reason="a small graph", levels=3, widest_level=8, widths=(2, 8, 4)),
        seconds={"read": 0.01, "optimize": 0.24},
        warnings=warnings,
    )
    figures = Figures.of(report)
    return Entry(
        name=name, source=name, state="done", figures=figures, report=report if with_report else None
    )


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


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_TRAFFIC)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a summary's page, which must then neither log an error nor ask for any other file."""
    path = tmp_path / "report.html"
    page = browser.new_page(offline=True)
    errors, requests = [], []
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_page(summary):
        path.write_text(render_page(summary), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []
    assert requests == [path.as_uri()]


def names(page):
    return page.locator(".job .name").all_text_contents()


def words(locator):
    return " ".join(locator.inner_text().split())


def test_totals_and_problems_come_first(show):
    page = show(summary_of(MIXED, options=Options(opset=21)))
    assert words(page.locator("#totals")) == (
        "Done 3 of 5 1 failed, 1 cancelled Verified 2 of 3 1 unverified "
        "Nodes 270 \N{MINUS SIGN}78.0% from 1,230 "
        "Size 2.7 kB \N{MINUS SIGN}100.0% from 7.5 MB Work 0.8 s summed over all jobs"
    )
    assert "ended 2026-03-01 12:02 UTC after 2 min 15 s" in words(page.locator(".masthead"))
    assert words(page.locator("#options")) == "opset=21"
    assert [section.get_attribute("id") for section in page.locator("section").all()] == [
        "totals",
        "failed",
        "unverified",
        "models",
    ]
    assert page.inner_text("#failed .cause") == "the file is cut short\nat byte 1081"
    assert words(page.locator("#unverified .problem")) == "vendor.onnx no kernel for com.acme.Fold"
    assert names(page) == ["wrecked.onnx", "vendor.onnx", "stopped.onnx", "m9.onnx", "m10.onnx"]
    assert page.locator("#never-queued").count() == 0


def test_columns_sort_by_value_with_missing_figures_last(show):
    page = show(summary_of(MIXED))
    page.click("th[data-key=nodes_after]")
    assert names(page)[:3] == ["vendor.onnx", "m9.onnx", "m10.onnx"]
    page.click("th[data-key=nodes_after]")
    assert names(page)[:3] == ["m10.onnx", "m9.onnx", "vendor.onnx"]
    page.click("th[data-key=name]")
    assert names(page)[:2] == ["m9.onnx", "m10.onnx"]


def test_filters(show):
    page = show(summary_of([*MIXED, done("cafe\N{COMBINING ACUTE ACCENT}.onnx")]))
    page.fill("#search", "ACME kernel")
    assert names(page) == ["vendor.onnx"]
    page.fill("#search", "café")
    assert len(names(page)) == 1
    page.select_option("#status", "cancelled")
    assert page.inner_text("#range") == "Nothing matches"
    page.click("#failed button")
    assert names(page) == ["wrecked.onnx"]


def test_a_row_opens_to_operators_rewrites_and_widths(show):
    page = show(summary_of([done("a.onnx")]))
    assert (
        words(page.locator(".job")) == "a.onnx verified 100 40 \N{MINUS SIGN}60% 2.5 MB 900 bytes cpu 250 ms"
    )
    page.press(".job button", "Enter")
    assert words(page.locator(".operators")) == "Reshape 95 39 Cast 5 0 Gelu 0 1"
    assert words(page.locator(".rewrites")) == "merge_reshapes 12 fold_constants 7"
    assert "largest difference 2.4e-07" in page.inner_text(".details")
    first, second, third = (bar.bounding_box()["height"] for bar in page.locator(".widths span").all())
    assert (second / first, third / first) == pytest.approx((4, 2), rel=0.02)
    page.click(".job")
    assert page.locator(".details").count() == 0


def test_warnings_are_marked_and_can_be_searched_for(show):
    page = show(summary_of([done("a.onnx"), done("b.onnx", warnings=("left out fuse_gelu",))]))
    page.fill("#search", "warning")
    assert names(page) == ["b.onnx"]
    assert page.locator(".job .status").all_text_contents() == ["verified", "warning"]


def test_a_job_without_a_report_says_where_it_is(show):
    page = show(summary_of([done("a.onnx", with_report=False)]))
    page.click(".job")
    assert "a.onnx.json" in page.inner_text(".details")


def test_names_stay_text(show):
    odd = "</script><!--<script><b class='odd'>&amp;\"{{ 1 + 1 }}"
    jobs = [failed(odd, odd), done(odd, reason=odd, operator=odd, warnings=(odd,))]
    page = show(summary_of(jobs, batch=odd, destination=odd, options=Options(outputs=(odd,))))
    for row in page.locator(".job").all():
        row.click()
    assert page.locator("b").count() == 0
    assert names(page) == [odd, odd]
    assert page.locator(".cause").all_text_contents() == [odd] * 4 + [f"warning: {odd}"]
    assert page.locator(".operators .name").first.text_content() == odd
    assert page.title().endswith(odd)


def test_a_sort_batch_says_nothing_of_verification(show):
    page = show(summary_of([done("a.npz", reason="only sorted")], kind="sort"))
    page.click(".job")
    assert "verified" not in page.inner_text("body").lower()
    assert page.locator(".widths").is_visible()


def test_a_batch_whose_producer_died_says_so(show):
    page = show(summary_of([], never_queued=1200))
    assert "1,200" in page.inner_text("#never-queued")


def test_dark_and_light_follow_the_system(show):
    page = show(summary_of(MIXED))
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(247, 246, 243)", "rgb(20, 20, 23)"]


def test_ten_thousand_models_make_a_small_document(show):
    jobs = [done(f"m{n}.onnx", before=100 + n, reason="no inputs" if n % 2 else None) for n in range(9000)]
    jobs += [failed(f"bad{n}.onnx", f"bad{n}.onnx is empty") for n in range(1000)]
    page = show(summary_of(jobs))
    assert page.locator("*").count() < 2000
    assert "and 4,495 more" in page.inner_text("#unverified")
    page.click("#next")
    assert page.inner_text("#range") == "101\N{EN DASH}200 of 10,000"
    page.click("th[data-key=change]")
    assert names(page)[0] == "m8999.onnx"
    page.fill("#search", "m4321.")
    assert names(page) == ["m4321.onnx"]
    assert page.is_disabled("#next")
