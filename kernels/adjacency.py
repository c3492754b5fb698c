"""Edge lists to compressed sparse rows, on the CPU.

To fill the rows, each thread owns a range of nodes. It reads the whole edge list and picks out its own
edges without a branch, so no two threads write to one row, and every row keeps its edges in order.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from burnish.kernels import memory
from burnish.kernels.edges import Edges, Ids
from burnish.kernels.jit import Loop, fetch_add, prefetch, unsigned, worth_compiling
from burnish.kernels.threads import MAX_OWNERS, even_shares, in_parallel, parts_for

AHEAD = 64
"""How many steps early a loop asks for memory. The kernels' time is cache misses, which then overlap."""
_BATCH = 4096


class Adjacency(NamedTuple):
    """The successors of node v, in edge order, are `successors[offsets[v]:offsets[v + 1]]`."""

    offsets: Ids
    successors: Ids


def is_worth_compiling(edges: Edges) -> bool:
    """Decides once for a whole traversal, which interprets three nodes or edges in a step."""
    return worth_compiling((edges.num_nodes + edges.count) // 3)


def adjacency(edges: Edges, compiled: bool) -> Adjacency:
    offsets = occurrences(edges.src, edges.num_nodes + 1, compiled)
    if not compiled:
        return Adjacency(
            offsets.cumsum(dtype=np.int32) - offsets, edges.dst[edges.src.argsort(kind="stable")]
        )
    _ACCUMULATE.compiled(offsets)
    successors = memory.zeros(edges.count)
    edge_shares = np.array(even_shares(0, edges.count, _parts(edges.count)), np.int32)
    shares = offsets.searchsorted(edge_shares, "right").tolist()
    in_parallel(partial(_FILL_ROWS.compiled, edges.src, edges.dst, offsets, successors), shares)
    return Adjacency(offsets, successors)


def occurrences(ids: Ids, size: int, compiled: bool) -> Ids:
    """How often each id below `size` occurs."""
    if not compiled:
        return np.bincount(ids, minlength=size).astype(np.int32)
    counts = memory.zeros(size)
    shares = [
        (memory.zeros(size // 4 + 1).view(np.uint8), *share)
        for share in even_shares(0, len(ids), _parts(len(ids)))
    ]
    in_parallel(partial(_COUNT.compiled, ids, counts), shares)
    for low_bytes, _, _ in shares:
        counts += low_bytes[:size]
    return counts


def _parts(edges: int) -> int:
    return min(parts_for(edges // 8), MAX_OWNERS)


def _count(ids: Ids, counts: Ids, low_bytes: Any, start: int, stop: int) -> None:
    """Counts in bytes of its own, which fit the caches far better, and carries into `counts`."""
    for position in range(start, stop):
        prefetch(low_bytes, ids[unsigned(min(position + AHEAD, stop - 1))])
        node = unsigned(ids[unsigned(position)])
        low_bytes[node] += 1
        if low_bytes[node] == 0:
            fetch_add(counts, node, 256)


def _accumulate(counts: Ids) -> None:
    total = 0
    for node in range(len(counts)):
        total += counts[node]
        counts[node] = total


def _fill_rows(src: Ids, dst: Ids, offsets: Ids, successors: Ids, low: int, high: int) -> None:
    """Fills the rows in `range(low, high)` from their ends, which `offsets` holds, back to their starts."""
    places, targets = np.zeros(_BATCH + AHEAD, np.int32), np.empty(_BATCH, np.int32)
    for stop in range(len(src), 0, -_BATCH):
        size = 0
        for edge in range(stop - 1, max(stop - _BATCH, 0) - 1, -1):
            places[unsigned(size)] = row = src[unsigned(edge)]
            targets[unsigned(size)] = dst[unsigned(edge)]
            size += unsigned(row - low) < unsigned(high - low)
        for position in range(size):
            prefetch(offsets, places[position + AHEAD])
            row = unsigned(places[position])
            offsets[row] = places[position] = offsets[row] - 1
        for position in range(size):
            prefetch(successors, places[position + AHEAD])
            successors[unsigned(places[position])] = targets[position]


_COUNT = Loop(_count)
_ACCUMULATE = Loop(_accumulate)
_FILL_ROWS = Loop(_fill_rows)
