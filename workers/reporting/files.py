"""The files that are stored when a batch ends."""

from burnish.workers.records import PAGE_FILE, SUMMARY_FILE
from burnish.workers.reporting.page import render_page
from burnish.workers.reporting.spreadsheet import render_csv
from burnish.workers.reporting.summary import Summary

CSV_FILE = "jobs.csv"


def batch_files(summary: Summary) -> dict[str, bytes]:
    """Their contents by name, in the order of storing: the summary marks the others complete."""
    texts = {
        CSV_FILE: render_csv(summary),
        PAGE_FILE: render_page(summary),
        SUMMARY_FILE: summary.model_dump_json(),
    }
    return {name: text.encode() for name, text in texts.items()}
