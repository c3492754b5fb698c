"""From a file's bytes to columns, and from columns to a graph."""
