"""The stages of a job in order, and the Python API."""
