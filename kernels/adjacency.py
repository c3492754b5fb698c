"""Edge lists to compressed sparse rows, on the CPU."""

from typing import NamedTuple

import numpy as np

from burnish.kernels import memory
from burnish.kernels.edges import Edges, Ids
from burnish.kernels.jit import Loop, prefetch, unsigned, worth_compiling

AHEAD = 24
"""How many steps early a loop asks for memory. The kernels' time is cache misses, which then overlap."""


class Adjacency(NamedTuple):
    """The successors of node v, in edge order, are `successors[offsets[v]:offsets[v + 1]]`."""

    offsets: Ids
    successors: Ids


def is_worth_compiling(edges: Edges) -> bool:
    """Decides once for a whole traversal, which interprets three nodes or edges in a step."""
    return worth_compiling((edges.num_nodes + edges.count) // 3)


def adjacency(edges: Edges, compiled: bool) -> Adjacency:
    offsets = occurrences(edges.src, edges.num_nodes + 1, compiled)
    if compiled:
        successors = memory.zeros(edges.count)
        _FILL_ROWS.compiled(edges.src, edges.dst, offsets, successors)
        return Adjacency(offsets, successors)
    return Adjacency(offsets.cumsum(dtype=np.int32) - offsets, edges.dst[edges.src.argsort(kind="stable")])


def occurrences(ids: Ids, size: int, compiled: bool) -> Ids:
    """How often each id below `size` occurs."""
    if not compiled:
        return np.bincount(ids, minlength=size).astype(np.int32)
    counts = memory.zeros(size)
    _COUNT.compiled(ids, counts)
    return counts


def _count(ids: Ids, counts: Ids) -> None:
    last = len(ids) - 1
    for position in range(len(ids)):
        prefetch(counts, ids[unsigned(min(position + AHEAD, last))])
        counts[unsigned(ids[position])] += 1


def _fill_rows(src: Ids, dst: Ids, offsets: Ids, successors: Ids) -> None:
    """Turns the out-degrees in `offsets` into the rows' ends, and fills each row back to its start."""
    total = 0
    for node in range(len(offsets)):
        total += offsets[node]
        offsets[node] = total
    for edge in range(len(src) - 1, -1, -1):
        prefetch(offsets, src[unsigned(max(edge - 2 * AHEAD, 0))])
        prefetch(successors, offsets[unsigned(src[unsigned(max(edge - AHEAD, 0))])] - 1)
        row = unsigned(src[unsigned(edge)])
        slot = offsets[row] - 1
        offsets[row] = slot
        successors[unsigned(slot)] = dst[unsigned(edge)]


_COUNT = Loop(_count)
_FILL_ROWS = Loop(_fill_rows)
