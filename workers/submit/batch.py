"""A queued batch, as its owner follows and steers it."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from burnish.workers.errors import QueueOutageError
from burnish.workers.ledger.batches import Batches
from burnish.workers.ledger.connection import Connection, patiently
from burnish.workers.settings import load_settings
from burnish.workers.status import Status

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.2
_MINUTES_OF_PATIENCE = 10


class Batch:
    """`burnish.submit` returns one, and `Batch(id)` finds it again from any process."""

    def __init__(self, id: str, *, redis_url: str | None = None) -> None:
        settings = load_settings(redis_url=redis_url)
        self.id = id
        self._batches = Batches(Connection(settings), settings)

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def status(self) -> Status:
        """The batch's counts, in a time that does not depend on its size."""
        return self._batches.status(self.id)

    def wait(
        self, timeout: float | None = None, *, progress: Callable[[Status], None] | None = None
    ) -> Status:
        """Return once every job has ended and the summary is stored. Rides out a failover of Redis.

        Raises TimeoutError after `timeout` seconds. `progress` is called a few times a second.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def next_status() -> Status:
            self._batches.await_end(self.id, _SECONDS_BETWEEN_UPDATES)
            return self.status()

        # The first look is not patient, so that a wrong address fails at once.
        status = self.status()
        while True:
            if progress:
                progress(status)
            if status.state == "ended":
                if status.summary is None:
                    self._remove_uploads()  # No worker may have been able to.
                return status
            if time.monotonic() >= deadline:
                raise TimeoutError(f"batch {self.id} has not ended after {timeout:g} s")
            try:
                status = next_status()
            except QueueOutageError as error:
                log.warning("%s; trying again for up to %d minutes", error, _MINUTES_OF_PATIENCE)
                status = patiently(next_status, min(60 * _MINUTES_OF_PATIENCE, deadline - time.monotonic()))

    def cancel(self) -> Status:
        """Drop the queued jobs. Running ones are stopped within seconds; `wait` returns after that."""
        self._batches.cancel(self.id)
        status = self.status()
        # The jobs of a dead worker count as running until another worker recovers them.
        if status.state == "summarizing" or (status.state == "running" and not self._batches.workers()):
            self._remove_uploads()
        return status

    def retry(self) -> Status:
        """Queue the failed jobs again, and no others. Their local files are uploaded again."""
        from burnish.workers.submit.uploads import upload_again

        batches = self._batches
        batches.retry(self.id, upload_again(batches.record(self.id), batches.failed_jobs(self.id)))
        return self.status()

    def _remove_uploads(self) -> None:
        from burnish.workers.submit.uploads import remove_leftover_uploads

        with suppress(ValidationError):
            remove_leftover_uploads(self._batches.record(self.id))
