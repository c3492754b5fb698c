"""Time per stage of a job."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started

    def seconds(self) -> dict[str, float]:
        return {name: round(seconds, 6) for name, seconds in self._seconds.items()}


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is millions of live objects, which the collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
