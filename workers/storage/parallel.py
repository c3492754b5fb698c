"""Many small requests at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.place import Place

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_PARALLEL_REQUESTS = 16


def in_parallel(ask: Callable[[Item], Answer], items: Sequence[Item], *places: Place) -> list[Answer]:
    """Threads hide a store's round trips, but would only slow down a disk: `places` tell which is asked."""
    if len(items) < 2 or all(isinstance(place, LocalPlace) for place in places):
        return [ask(item) for item in items]
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        return list(pool.map(ask, items))
    finally:
        pool.shutdown(cancel_futures=True)
