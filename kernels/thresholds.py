"""From how many edges on a GPU is worth using: as measured on this host, or else as estimated."""

import json
import math
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from burnish.kernels.threads import thread_budget


class Thresholds(NamedTuple):
    """Numbers of edges. Past MAX_EDGES, they say that the GPU never gains."""

    warm: int
    """Below this, the CPU is done before the launches and transfers would be."""
    cold: int
    """The same where CuPy must first be imported, a context made and the kernels loaded."""

    @property
    def thin(self) -> int:
        """Graphs with at most two edges a node tend to be narrow, so the attempt must cost little."""
        return 10 * self.warm


ESTIMATED = Thresholds(warm=100_000, cold=40_000_000)
FEWEST_EDGES = 2**14
"""No measurement sends a smaller graph to the GPU."""


def measurements_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "burnish" / "break-even.json"


def current() -> Thresholds:
    """The more threads the CPU has, the later the GPU gains, so the nearest measured budget counts."""
    if not (measured := _stored()):
        return ESTIMATED
    budget = thread_budget()
    return measured[min(measured, key=lambda threads: abs(math.log(threads / budget)))]


def store(by_threads: dict[int, Thresholds]) -> None:
    path = measurements_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = Path(folder) / path.name
        written.write_text(
            json.dumps({threads: each._asdict() for threads, each in by_threads.items()}, indent=2)
        )
        written.replace(path)
    _stored.cache_clear()


@cache
def _stored() -> dict[int, Thresholds]:
    """A file that is missing or damaged only costs speed."""
    with suppress(OSError, RuntimeError, ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(measurements_path().read_bytes()).items()
        return {
            max(int(threads), 1): Thresholds(int(each["warm"]), int(each["cold"])) for threads, each in stored
        }
    return {}
