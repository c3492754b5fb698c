"""A worker host: it takes jobs from the queue and runs them in engines."""
