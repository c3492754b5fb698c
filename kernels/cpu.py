"""The level sort and reachability on the CPU.

Both are one traversal: a node joins the next level when the last edge that it waits for arrives. In a
sort it waits for all of its edges, and in a search for any one.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from burnish.kernels import memory
from burnish.kernels.adjacency import AHEAD, Adjacency, adjacency, is_worth_compiling, occurrences
from burnish.kernels.cycles import cycle_among
from burnish.kernels.edges import Edges, Ids
from burnish.kernels.jit import Loop, prefetch, unsigned, worth_compiling
from burnish.kernels.lookahead import descendants_to_prefetch

UNREACHED = -1
_WIDE = 32
"""From this many nodes on, a level has enough independent cache misses to overlap them."""
_BATCH = 4096
"""Edges gathered at a time: few enough to stay in the first-level cache."""


class Traversal(NamedTuple):
    """A traversal between two levels. A GPU can hand one over for the CPU to finish."""

    graph: Adjacency
    waiting: Ids
    """How many more edges must arrive at each node."""
    levels: Ids
    frontier: Ids
    level: int
    """The level of the nodes in `frontier`, which `levels` does not hold yet."""


def sort(edges: Edges) -> tuple[Ids, Ids]:
    """`order` and `levels`."""
    compiled = is_worth_compiling(edges)
    waiting = occurrences(edges.dst, edges.num_nodes, compiled)
    return ordered(edges, _traverse(edges, waiting, compiled))


def search(edges: Edges, starts: Ids) -> npt.NDArray[np.bool_]:
    """The mask of nodes that can be reached from `starts`."""
    waiting = memory.zeros(edges.num_nodes)
    waiting.fill(1)
    waiting[starts] = 0
    return np.not_equal(_traverse(edges, waiting, is_worth_compiling(edges)), UNREACHED)


def _traverse(edges: Edges, waiting: Ids, compiled: bool) -> Ids:
    levels = memory.zeros(edges.num_nodes)
    levels.fill(UNREACHED)
    frontier = (waiting == 0).nonzero()[0].astype(np.int32)
    return finish(Traversal(adjacency(edges, compiled), waiting, levels, frontier, 0), compiled)


def finish(traversal: Traversal, compiled: bool) -> Ids:
    """Runs to the end, and returns the levels."""
    graph, waiting, levels, frontier, level = traversal
    if not compiled:
        offsets, successors = graph.offsets.tolist(), graph.successors.tolist()
        _advance_plainly(offsets, successors, waiting.tolist(), levels.data, frontier.tolist(), level)
        return levels
    ahead = descendants_to_prefetch(graph, frontier)
    # One spare slot, since a node is stored before it is known to be ready.
    queue = memory.zeros(len(levels) + 1)
    queue[: len(frontier)] = frontier
    _ADVANCE.compiled(*graph, waiting, levels, queue, len(frontier), level, np.empty(_BATCH, np.int32), ahead)
    return levels


def ordered(edges: Edges, levels: Ids) -> tuple[Ids, Ids]:
    """Completes a sort whose traversal has ended. A node that it never reached is on or behind a cycle."""
    if levels.min(initial=0) == UNREACHED:
        raise cycle_among(edges.on_host(), levels == UNREACHED)
    # NumPy's stable sort gets through some twenty nodes in a step.
    if not worth_compiling(len(levels) // 20):
        return levels.argsort(kind="stable").astype(np.int32), levels
    order = memory.zeros(len(levels))
    _ORDER.compiled(levels, memory.zeros(int(levels.max(initial=0)) + 1), order)
    return order, levels


def _advance_plainly(
    offsets: list[int],
    successors: list[int],
    waiting: list[int],
    levels: memoryview,
    frontier: list[int],
    level: int,
) -> None:
    """The traversal as the interpreter runs it best. `_advance` is the same, arranged for the caches."""
    while frontier:
        ready = []
        for node in frontier:
            levels[node] = level
            for successor in successors[offsets[node] : offsets[node + 1]]:
                waiting[successor] = left = waiting[successor] - 1
                if left == 0:
                    ready.append(successor)
        frontier = ready
        level += 1


def _advance(
    offsets: Ids,
    successors: Ids,
    waiting: Ids,
    levels: Ids,
    queue: Ids,
    tail: int,
    level: int,
    batch: Ids,
    ahead: Ids,
) -> None:
    """The current level is `queue[head:tail]`, and the next is appended behind it."""
    head = 0
    while head < tail:
        if tail - head < _WIDE:
            head, tail, level = _advance_while_narrow(
                offsets, successors, waiting, levels, queue, head, tail, level, ahead
            )
        else:
            end = _advance_wide(offsets, successors, waiting, levels, queue, head, tail, level, batch)
            head, tail, level = tail, end, level + 1


def _advance_while_narrow(
    offsets: Ids,
    successors: Ids,
    waiting: Ids,
    levels: Ids,
    queue: Ids,
    head: int,
    tail: int,
    level: int,
    ahead: Ids,
) -> tuple[int, int, int]:
    """Each level asks for all of its memory before it uses any, so that at least its own misses overlap."""
    while 0 < tail - head < _WIDE:
        level_end = tail
        for position in range(head, level_end):
            node = unsigned(queue[unsigned(position)])
            levels[node] = level
            if len(ahead):
                descendant = unsigned(ahead[node])
                prefetch(ahead, descendant)
                prefetch(waiting, descendant)
                prefetch(levels, descendant)
                prefetch(successors, offsets[descendant])
            for edge in range(offsets[node], offsets[node + 1]):
                prefetch(waiting, successors[unsigned(edge)])
                prefetch(offsets, successors[unsigned(edge)])
        for position in range(head, level_end):
            node = unsigned(queue[unsigned(position)])
            for edge in range(offsets[node], offsets[node + 1]):
                successor = unsigned(successors[unsigned(edge)])
                prefetch(successors, offsets[successor])
                left = waiting[successor] - 1
                waiting[successor] = left
                queue[unsigned(tail)] = successor
                tail += left == 0
        head = level_end
        level += 1
    return head, tail, level


def _advance_wide(
    offsets: Ids,
    successors: Ids,
    waiting: Ids,
    levels: Ids,
    queue: Ids,
    head: int,
    tail: int,
    level: int,
    batch: Ids,
) -> int:
    """One level, its edges gathered into batches so that their ends can be fetched ahead."""
    last = tail - 1
    size = 0
    for position in range(head, last + 1):
        upcoming = queue[unsigned(min(position + 2 * AHEAD, last))]
        prefetch(offsets, upcoming)
        prefetch(levels, upcoming)
        prefetch(successors, offsets[unsigned(queue[unsigned(min(position + AHEAD, last))])])
        node = unsigned(queue[unsigned(position)])
        levels[node] = level
        for edge in range(offsets[node], offsets[node + 1]):
            batch[unsigned(size)] = successors[unsigned(edge)]
            size += 1
            if size == _BATCH:
                tail = _arrive(batch, size, waiting, queue, tail)
                size = 0
    return _arrive(batch, size, waiting, queue, tail)


def _arrive(batch: Ids, size: int, waiting: Ids, queue: Ids, tail: int) -> int:
    for position in range(size):
        prefetch(waiting, batch[unsigned(min(position + AHEAD, size - 1))])
        node = unsigned(batch[position])
        left = waiting[node] - 1
        waiting[node] = left
        # No branch: whether a node is ready cannot be predicted.
        queue[unsigned(tail)] = node
        tail += left == 0
    return tail


def _order(levels: Ids, cursors: Ids, order: Ids) -> None:
    """A counting sort."""
    for node in range(len(levels)):
        cursors[unsigned(levels[node])] += 1
    total = 0
    for level in range(len(cursors)):
        width = cursors[level]
        cursors[level] = total
        total += width
    for node in range(len(levels)):
        level = unsigned(levels[node])
        order[unsigned(cursors[level])] = node
        cursors[level] += 1


_ADVANCE = Loop(_advance, _advance_while_narrow, _advance_wide, _arrive)
_ORDER = Loop(_order)
