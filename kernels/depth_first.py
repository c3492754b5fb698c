"""The depth-first orders. They keep their own stacks, so a graph may be as deep as it likes."""

from collections.abc import Callable, Hashable, Iterable
from typing import SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

from burnish.kernels.adjacency import adjacency, is_worth_compiling, occurrences
from burnish.kernels.cycles import cycle_among, cycle_from_backward_path
from burnish.kernels.edges import Array, Ids, checked_edges, checked_ids, to_host
from burnish.kernels.errors import CycleError
from burnish.kernels.jit import Loop

Node = TypeVar("Node", bound=Hashable)

_NEW, _OPEN, _DONE = 0, 1, 2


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
    states = np.zeros(edges.num_nodes, np.uint8)
    path, resume_at, order = (np.empty(edges.num_nodes, np.int32) for _ in range(3))
    placed, cycle_start, cycle_end = _FROM_TARGETS.version(compiled)(
        offsets, predecessors, targets, states, path, resume_at, order
    )
    if cycle_start < cycle_end:
        raise cycle_from_backward_path(path[cycle_start:cycle_end])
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
    path: Ids,
    resume_at: Ids,
    order: Ids,
) -> tuple[int, int, int]:
    """Returns how many nodes were placed, and the span of `path` that is a cycle, if there is one."""
    placed = 0
    for target in targets:
        if states[target] == _DONE:
            continue
        depth, node, edge = 0, target, offsets[target]
        states[node] = _OPEN
        while True:
            if edge == offsets[node + 1]:
                states[node] = _DONE
                order[placed] = node
                placed += 1
                if depth == 0:
                    break
                depth -= 1
                node, edge = path[depth], resume_at[depth]
                continue
            needed = predecessors[edge]
            edge += 1
            if states[needed] == _DONE:
                continue
            path[depth], resume_at[depth] = node, edge
            depth += 1
            if states[needed] == _OPEN:
                start = 0
                while path[start] != needed:
                    start += 1
                return placed, start, depth
            node, edge = needed, offsets[needed]
            states[node] = _OPEN
    return placed, 0, 0


_FROM_SOURCES = Loop(_from_sources)
_FROM_TARGETS = Loop(_from_targets)
