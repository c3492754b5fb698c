"""A batch's report.html."""

from burnish.workers.reporting.page.rendering import render_page

__all__ = ["render_page"]
