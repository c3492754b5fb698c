"""Large arrays that are accessed at random."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from burnish.kernels.edges import Ids
from burnish.kernels.threads import in_blocks, parts_for

_HUGE_PAGE = 2**21
_SIZES_THAT_NUMPY_MISSES = range(2**20, 2**25)
"""NumPy asks for huge pages only from 4 MiB on, and up to 32 MiB malloc may reuse small ones."""


def zeros(length: int) -> Ids:
    """On huge pages. With small ones, nearly every random access also misses the TLB."""
    size = 4 * length
    if sys.platform != "linux" or size not in _SIZES_THAT_NUMPY_MISSES:
        return np.zeros(length, np.int32)
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    to_boundary = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE
    return np.frombuffer(pages, np.int32, length, to_boundary)


def gathered(array: Ids, indices: Ids) -> Ids:
    """`array[indices]`, with the cache misses shared among threads."""
    if parts_for(len(indices)) == 1:
        return array[indices]
    result = np.empty(len(indices), array.dtype)
    in_blocks(lambda start, stop: array.take(indices[start:stop], out=result[start:stop]), len(indices))
    return result
