"""Where a batch and the workers stand, as the ledger tells it."""

from datetime import datetime
from typing import Literal

from burnish.workers.records import Kind, Record


class Status(Record):
    """Where a batch stands. `queued`, `running`, `done`, `failed` and `cancelled` add up to `total`."""

    batch: str
    kind: Kind
    state: Literal["submitting", "running", "summarizing", "ended"]
    destination: str
    created: datetime
    total: int = 0
    queued: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    skipped: int = 0
    """Those of `done` whose stored result was up to date."""
    verified: int = 0
    unverified: int = 0
    never_queued: int = 0
    """Sources beyond `total` that were left out because the submission stopped half way."""
    summary_error: str | None = None
    """Why the batch's summary could not be stored."""

    @property
    def succeeded(self) -> bool:
        """Whether every source has its result, and the batch its summary."""
        whole = not self.never_queued and self.summary_error is None
        return self.state == "ended" and self.done == self.total and whole


class WorkerStatus(Record):
    """A live worker."""

    name: str
    version: str
    devices: tuple[str, ...]
    """One for each engine."""
    jobs: tuple[str, ...] = ()
