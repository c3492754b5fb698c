"""A batch's summary, page and table."""
