"""Which cores a worker's threads and engines run on."""

import ctypes
import os
import sys
from contextlib import suppress


def stay_on_this_core() -> None:
    """Keep the calling thread, and those that it starts, on one core.

    They run one at a time anyway, and passing the GIL between cores doubles what a job costs them.
    """
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            os.sched_setaffinity(0, {ctypes.CDLL(None).sched_getcpu()})


def allow_all_cores(child: int) -> None:
    """Give a child process the main thread's cores, whichever thread has started it."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setaffinity(child, os.sched_getaffinity(os.getpid()))
