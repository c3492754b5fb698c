"""A worker's timer: it renews the leases, and recovers what other workers have dropped."""

import logging
import math
import time
from collections.abc import Callable
from threading import Event, Lock, Thread

from burnish.workers.errors import QueueError
from burnish.workers.host.policy import MOST_OUTAGES
from burnish.workers.ledger.leases import Beat, Leases
from burnish.workers.settings import Settings

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(self, settings: Settings, leases: Leases, send: Callable[[], Beat]) -> None:
        self.latest: Beat | None = None
        """The ledger's latest answer; None while Redis is away."""
        self.last_turn = time.monotonic()
        """When the timer last came round."""
        self._settings = settings
        self._leases = leases
        self._send = send
        self._in_order = Lock()
        self._stopping = Event()
        self._thread = Thread(target=self._run, name="heartbeat", daemon=True)

    def start(self) -> None:
        self.send()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def send(self) -> None:
        with self._in_order:
            self.latest = self._send()

    def _run(self) -> None:
        lease = self._settings.lease_seconds
        connected_since, last_answer = 0.0, -math.inf
        while not self._stopping.wait(self._settings.beat_seconds):
            self.last_turn = time.monotonic()
            try:
                self.send()
                now = time.monotonic()
                if now - last_answer > lease / 2:
                    connected_since = now
                last_answer = now
                # Just after an outage every lease looks expired, until its holder has had time to renew.
                for job_id in self._leases.reap(now - connected_since >= lease / 5, MOST_OUTAGES):
                    log.warning("job recovered from a lost worker", extra={"job": job_id})
            except QueueError as error:
                if self.latest is not None:
                    log.warning("%s", error)
                self.latest = None
