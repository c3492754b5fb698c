"""Uploads that run while the GPU works on what has already arrived."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from burnish.kernels.edges import Array, Ids
from burnish.kernels.threads import even_shares, in_parallel, parts_for

PART_SIZE = 2**21
"""Ids in each of the two pinned buffers. Pinning a whole array would take longer than copying it."""
_MOST_COPYING_THREADS = 4


def upload_in_parts(cupy: Any, ids: Ids, target: Array) -> Iterator[slice]:
    """Copies `ids` to `target`, and yields each part as soon as the current stream may be given work on it.

    The host fills one pinned buffer while the GPU reads the other, on a stream of its own.
    """
    if not len(ids):
        return
    size, work, copying = (
        min(len(ids), PART_SIZE),
        cupy.cuda.get_current_stream(),
        cupy.cuda.Stream(non_blocking=True),
    )
    buffers = np.frombuffer(cupy.cuda.alloc_pinned_memory(8 * size), np.int32, 2 * size).reshape(2, size)
    # The pool may have given `target` memory that an earlier kernel still uses.
    copying.wait_event(work.record())
    arrivals: list[Any] = []
    try:
        for turn, start in enumerate(range(0, len(ids), size)):
            part = slice(start, min(start + size, len(ids)))
            buffer = buffers[turn % 2, : part.stop - start]
            if turn >= 2:
                arrivals[turn - 2].synchronize()
            threads = min(parts_for(len(buffer) // 16), _MOST_COPYING_THREADS)
            in_parallel(partial(_copy, buffer, ids[part]), even_shares(0, len(buffer), threads))
            target[part].set(buffer, copying)
            arrivals.append(copying.record())
            work.wait_event(arrivals[-1])
            yield part
    finally:
        copying.synchronize()  # The buffers go back to their pool.


def _copy(target: Ids, source: Ids, start: int, stop: int) -> None:
    target[start:stop] = source[start:stop]
