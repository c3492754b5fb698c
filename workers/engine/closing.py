"""A batch's last job: store its summary, and remove the files that nothing needs any more."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from burnish.workers.engine.protocol import Summarize
from burnish.workers.engine.results import read_report, report_place
from burnish.workers.engine.site import Site
from burnish.workers.figures import Entry, Figures
from burnish.workers.records import PAGE_FILE, SUMMARY_FILE
from burnish.workers.reporting.page import render_page
from burnish.workers.reporting.summary import MOST_REPORTS, Summary, Totals

_PARALLEL_REQUESTS = 16


def summarize(task: Summarize, site: Site) -> None:
    batch = site.batch
    entries = _with_reports(list(task.entries.values()), site)
    summary = Summary(
        batch=batch.id,
        kind=batch.kind,
        destination=batch.destination,
        options=batch.options,
        created=batch.created,
        ended=datetime.now(UTC),
        never_queued=task.never_queued,
        totals=Totals.of(entries),
        jobs=tuple(sorted(entries, key=lambda entry: entry.name)),
    )
    texts = {PAGE_FILE: render_page(summary), SUMMARY_FILE: summary.model_dump_json()}
    with site.workspace("summary") as workspace:
        for name, text in texts.items():
            (workspace / name).write_text(text, encoding="utf-8")
        site.await_permission()
        for name in texts:
            site.stored(f"{batch.folder}/{name}").receive(workspace / name)
    site.stored(batch.staging).remove_folder()
    _remove_uploads(task, site)


def remove_upload(index: int, site: Site) -> None:
    site.stored(site.batch.upload_folder(index)).remove_folder()


def _remove_uploads(task: Summarize, site: Site) -> None:
    """All but those that `retry` would need."""
    needed = {str(index) for index, entry in task.entries.items() if entry.state == "failed"}
    needed |= {"inputs"} if needed else set()
    uploads = site.stored(site.batch.uploads)
    unneeded = [uploads / name for name, _ in uploads.files() if name.partition("/")[0] not in needed]
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda place: place.remove(), unneeded))


def _with_reports(entries: list[Entry], site: Site) -> list[Entry]:
    def with_report(entry: Entry) -> Entry:
        result = site.stored(entry.name)
        site.admit(report_place(result))
        report = read_report(result)
        if report is None or Figures.of(report) != entry.figures:
            return entry  # Another batch has replaced the result since.
        return entry.model_copy(update={"report": report.model_copy(update={"explanation": ()})})

    done = [entry for entry in entries if entry.figures]
    done.sort(key=lambda entry: bool(entry.figures and entry.figures.verified))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        detailed = {entry.name: entry for entry in pool.map(with_report, done[:MOST_REPORTS])}
    return [detailed.get(entry.name, entry) for entry in entries]
