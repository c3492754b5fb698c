"""The depth-first orders. They keep their own stacks, so a graph may be as deep as it likes."""

from collections.abc import Callable, Hashable, Iterable
from typing import SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

from burnish.kernels import memory
from burnish.kernels.adjacency import adjacency, is_worth_compiling, occurrences
from burnish.kernels.cycles import cycle_among, cycle_from_backward_path
from burnish.kernels.edges import Array, Ids, checked_edges, checked_ids, to_host
from burnish.kernels.errors import CycleError
from burnish.kernels.jit import Loop, prefetch, unsigned

Node = TypeVar("Node", bound=Hashable)

_NEW, _OPEN, _DONE = 0, 1, 2
_NONE, _MANY = -1, -2


def depth_first_order(src: Array, dst: Array, num_nodes: SupportsIndex) -> Ids:
    """Every node after all of its predecessors, with the leftmost branch finished first.

    Sources are taken in id order and successors in edge order. Raises CycleError.
    """
    edges = checked_edges(src, dst, num_nodes).on_host()
    compiled = is_worth_compiling(edges)
    waiting = occurrences(edges.dst, edges.num_nodes, compiled)
    stack, order = np.empty_like(waiting), np.empty_like(waiting)
    if _FROM_SOURCES.version(compiled)(*adjacency(edges, compiled), waiting, stack, order) < edges.num_nodes:
        raise cycle_among(edges, waiting > 0)
    return order


def order_from_targets(src: Array, dst: Array, num_nodes: SupportsIndex, targets: Array) -> Ids:
    """The targets and what they need, every node after its predecessors.

    Targets are taken in the order given and predecessors in edge order, so a valid order given as
    `targets` comes back unchanged. Raises CycleError if the targets need a cycle.
    """
    edges = checked_edges(src, dst, num_nodes).on_host()
    targets = to_host(checked_ids("targets", targets, edges.num_nodes))
    compiled = is_worth_compiling(edges)
    offsets, predecessors = adjacency(edges.reversed(), compiled)
    states, first_two = np.zeros(edges.num_nodes, np.uint8), memory.zeros(2 * edges.num_nodes)
    # Only as much of the stack is touched, and so takes memory, as the search is deep.
    stack, order = np.empty(edges.num_nodes + edges.count + 1, np.int32), np.empty(edges.num_nodes, np.int32)
    placed, depth = _FROM_TARGETS.version(compiled)(
        offsets, predecessors, targets, states, first_two, stack, order
    )
    if depth:
        path = ~stack[:depth][stack[:depth] < 0]
        raise cycle_from_backward_path(path[np.flatnonzero(path == stack[depth])[0] :])
    return order[:placed]


def order_from_targets_by(
    predecessors: Callable[[Node], Iterable[Node]], targets: Iterable[Node]
) -> list[Node]:
    """`order_from_targets` for any hashable ids. `predecessors` is called once for each node needed."""
    order: list[Node] = []
    states: dict[Node, int] = {}
    path: list[Node] = []
    unvisited = [iter(targets)]
    while unvisited:
        for node in unvisited[-1]:
            state = states.get(node, _NEW)
            if state == _OPEN:
                raise CycleError([node, *path[: path.index(node) : -1]])
            if state == _NEW:
                states[node] = _OPEN
                path.append(node)
                unvisited.append(iter(predecessors(node)))
                break
        else:
            unvisited.pop()
            if path:
                states[path[-1]] = _DONE
                order.append(path.pop())
    return order


def _from_sources(offsets: Ids, successors: Ids, waiting: Ids, stack: Ids, order: Ids) -> int:
    """Returns how many nodes were placed. Pushing from the right leaves the leftmost on top."""
    depth = placed = 0
    for source in range(len(waiting) - 1, -1, -1):
        if waiting[source] == 0:
            stack[depth] = source
            depth += 1
    while depth:
        depth -= 1
        node = stack[depth]
        order[placed] = node
        placed += 1
        for edge in range(offsets[node + 1] - 1, offsets[node] - 1, -1):
            successor = successors[edge]
            waiting[successor] -= 1
            if waiting[successor] == 0:
                stack[depth] = successor
                depth += 1
    return placed


def _from_targets(
    offsets: Ids,
    predecessors: Ids,
    targets: Ids,
    states: npt.NDArray[np.uint8],
    first_two: Ids,
    stack: Ids,
    order: Ids,
) -> tuple[int, int]:
    """Returns how many nodes were placed and, if `stack[depth]` closes a cycle, that depth.

    The stack holds the nodes to visit, and `~node` for those on the current path. Most nodes have at most two
    predecessors, and with those in `first_two` a step waits for one cache miss instead of two in a row.
    """
    for node in range(len(states)):
        start, count = offsets[node], offsets[node + 1] - offsets[node]
        first_two[2 * node] = _NONE if count == 0 else predecessors[start] if count <= 2 else _MANY
        first_two[2 * node + 1] = predecessors[start + 1] if count == 2 else _NONE
    placed = 0
    for target in targets:
        stack[0], depth = target, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if node < 0:
                states[unsigned(~node)] = _DONE
                order[placed] = ~node
                placed += 1
            elif states[unsigned(node)] == _OPEN:
                return placed, depth
            elif states[unsigned(node)] == _NEW:
                states[unsigned(node)] = _OPEN
                stack[depth] = ~node
                depth += 1
                has_many = first_two[unsigned(2 * node)] == _MANY
                start, stop = (
                    (offsets[node] + 0, offsets[node + 1] + 0) if has_many else (2 * node, 2 * node + 2)
                )
                for edge in range(stop - 1, start - 1, -1):
                    needed = predecessors[edge] if has_many else first_two[edge]
                    if needed != _NONE:
                        prefetch(first_two, 2 * needed)
                        prefetch(states, needed)
                        stack[depth] = needed
                        depth += 1
    return placed, 0


_FROM_SOURCES = Loop(_from_sources)
_FROM_TARGETS = Loop(_from_targets)
