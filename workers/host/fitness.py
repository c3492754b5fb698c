"""Tells a host's fault from a job's, and keeps the host away from the batches that it cannot work on.

A host that is set up wrongly fails faster than the others succeed, so it would take most of the jobs.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Lock

from burnish.workers.ledger.leases import Cover

log = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 3
"""So many different jobs of a batch, without a success between them, point to the host."""
_BATCHES_REMEMBERED = 256

# In leases. They let a good worker join or restart before a bad one fails the jobs that nobody takes.
_PATIENCE = {"uncovered": 0.5, "abandoned": 3}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8

Probe = Callable[[], bool]
"""Whether this host can write to a batch's destination."""


@dataclass
class _Experience:
    has_succeeded: bool = False
    failures: set[str] = field(default_factory=set)
    """The jobs that have failed since the last success."""
    pause: float = _FIRST_PAUSE


@dataclass
class _Bar:
    cause: str
    probe: Probe
    next_probe: float
    is_certain: bool
    """The probe has failed too."""
    uncovered_since: float | None = None
    is_waived: bool = False
    """No other worker takes the batch either, so this one tries its jobs, and they fail with a cause."""


class Fitness:
    """Safe to share between threads."""

    def __init__(self, lease_seconds: float) -> None:
        self.is_ready = True
        """False from a bar until it is lifted or a job succeeds."""
        self._lease = lease_seconds
        self._experience: OrderedDict[str, _Experience] = OrderedDict()
        self._bars: dict[str, _Bar] = {}
        self._lock = Lock()

    @property
    def barred_from(self) -> list[str]:
        return list(self._bars)

    @property
    def skipped(self) -> list[str]:
        return [batch for batch, bar in self._bars.copy().items() if not bar.is_waived]

    @property
    def problem(self) -> str | None:
        causes = [f"batch {batch}: {bar.cause}" for batch, bar in self._bars.copy().items()]
        return causes[-1] if causes else None

    def has_succeeded_in(self, batch: str) -> bool:
        with self._lock:
            return self._with(batch).has_succeeded

    def note_success(self, batch: str) -> None:
        with self._lock:
            self._with(batch)
            self._experience[batch] = _Experience(has_succeeded=True)
            self._lift(batch)
            self.is_ready = True

    def note_failure(
        self, batch: str, job: str, cause: str, probe: Probe, *, is_certain: Callable[[], bool]
    ) -> bool:
        """Whether this has barred the host from the batch. `is_certain`: one failure is enough for that."""
        if batch in self._bars:
            return False
        certain = is_certain()
        with self._lock:
            experience = self._with(batch)
            experience.failures.add(job)
            if batch in self._bars or not (certain or len(experience.failures) >= FAILURES_IN_A_ROW):
                return False
            cause = cause.partition("\n")[0]
            self._bars[batch] = _Bar(cause, probe, self._in(experience.pause), certain)
            experience.pause = min(2 * experience.pause, _LONGEST_PAUSE)
            self.is_ready = False
        log.error("this worker cannot work on batch %s, and leaves it to others: %s", batch, cause)
        return True

    def note_cover(self, cover: Mapping[str, Cover]) -> None:
        now = time.monotonic()
        with self._lock:
            for batch in cover.keys() & self._bars.keys():
                bar, state = self._bars[batch], cover[batch]
                if state in _PATIENCE:
                    bar.uncovered_since = bar.uncovered_since or now
                    leases = _PATIENCE[state] if bar.is_certain else 0
                    bar.is_waived = now - bar.uncovered_since >= leases * self._lease
                    continue
                bar.uncovered_since, bar.is_waived = None, False
                # The latest bar outlasts its batch, since the host is no better for that.
                if state == "ended" and (self.is_ready or batch != self.barred_from[-1]):
                    del self._bars[batch]

    def probe_again(self) -> None:
        """Lift the bars whose pause is over and whose probe passes. Slow while a store does not answer."""
        for batch, bar in self._bars.copy().items():
            if time.monotonic() >= bar.next_probe:
                passed = bar.probe()
                bar.next_probe = self._in(_FIRST_PAUSE)
                if passed:
                    with self._lock:
                        self._lift(batch)

    def _lift(self, batch: str) -> None:
        if self._bars.pop(batch, None):
            self.is_ready = self.is_ready or not self._bars
            log.info("this worker takes jobs of batch %s again", batch)

    def _with(self, batch: str) -> _Experience:
        experience = self._experience.setdefault(batch, _Experience())
        self._experience.move_to_end(batch)
        if len(self._experience) > _BATCHES_REMEMBERED:
            self._experience.popitem(last=False)
        return experience

    def _in(self, leases: float) -> float:
        return time.monotonic() + leases * self._lease
