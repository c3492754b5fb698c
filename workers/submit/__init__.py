"""From a user's sources to a queued batch."""
