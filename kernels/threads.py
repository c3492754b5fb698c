"""How many threads this process may keep busy."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

VARIABLE = "BURNISH_THREADS"

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_budget: int | None = None


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(os.getpid()))
    with suppress(OSError, ValueError):  # Without a quota, the file is missing or says "max".
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def thread_budget() -> int:
    """What `set_thread_budget` was given, else BURNISH_THREADS, else the usable cores."""
    if _budget is not None:
        return _budget
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{VARIABLE} must be a whole number of at least 1, not {text!r}")
    return int(text)


def set_thread_budget(threads: int | None) -> None:
    """Limits the threads of this process from now on. None restores the default."""
    global _budget
    if threads is not None and threads < 1:
        raise ValueError(f"the thread budget must be at least 1, not {threads}")
    _budget = threads
