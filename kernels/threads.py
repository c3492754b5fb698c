"""How many threads this process may keep busy, and how work is shared among them."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

VARIABLE = "BURNISH_THREADS"
ITEMS_PER_THREAD = 2**14
"""Starting a thread takes as long as a few thousand cache misses."""
MAX_OWNERS = 8
"""Where each thread reads the whole input to pick out its share, more would mostly add reading."""

_ITEMS_PER_BLOCK = 2**17
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_budget: int | None = None
_sharing: ContextVar[int] = ContextVar("sharing", default=1)
"""How many threads divide the budget where this one runs."""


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


def parts_for(items: int) -> int:
    """Among how many threads to share this many nodes, edges or names."""
    if items < 2 * ITEMS_PER_THREAD:
        return 1
    return min(max(thread_budget() // _sharing.get(), 1), items // ITEMS_PER_THREAD)


def even_shares(start: int, stop: int, parts: int) -> list[tuple[int, int]]:
    """`range(start, stop)` cut into this many ranges, each given by its start and stop."""
    return [*pairwise(start + (stop - start) * part // parts for part in range(parts + 1))]


def in_parallel(work: Callable[..., Result], shares: Sequence[tuple[Any, ...]]) -> list[Result]:
    """`work(*share)` for every share at once. The threads end with the call, so a fork inherits none."""
    if len(shares) == 1:
        return [work(*shares[0])]
    sharing = _sharing.get() * len(shares)

    def run(share: tuple[Any, ...]) -> Result:
        earlier = _sharing.set(sharing)
        try:
            return work(*share)
        finally:
            _sharing.reset(earlier)

    with ThreadPoolExecutor(len(shares) - 1) as pool:
        others = [pool.submit(run, share) for share in shares[1:]]
        return [run(shares[0]), *(other.result() for other in others)]


def in_blocks(work: Callable[[int, int], object], items: int) -> None:
    """`work(start, stop)` over `range(items)`. Threads take blocks in turn, which evens out uneven work."""
    parts = parts_for(items)
    blocks = even_shares(0, items, max(parts, items // _ITEMS_PER_BLOCK))
    in_parallel(
        lambda part: [work(*block) for block in blocks[part::parts]], [(part,) for part in range(parts)]
    )
