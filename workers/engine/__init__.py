"""The engine: a long-lived child process that does the work, so that a crash costs one attempt at one job."""
