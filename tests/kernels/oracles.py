"""The orders as their definitions state them, with no thought for speed and no code from the kernels."""

import graphlib

import numpy as np


def _pairs(src, dst):
    return list(zip(np.asarray(src).tolist(), np.asarray(dst).tolist(), strict=True))


def predecessors(src, dst, num_nodes):
    found = {node: [] for node in range(num_nodes)}
    for start, end in _pairs(src, dst):
        found[end].append(start)
    return found


def has_cycle(src, dst, num_nodes):
    try:
        graphlib.TopologicalSorter(predecessors(src, dst, num_nodes)).prepare()
    except graphlib.CycleError:
        return True
    return False


def is_cycle(cycle, src, dst):
    steps = set(_pairs(cycle, np.roll(cycle, -1)))
    return 0 < len(cycle) == len(set(cycle)) and steps <= set(_pairs(src, dst))


def levels(src, dst, num_nodes):
    before = predecessors(src, dst, num_nodes)
    found = [None] * num_nodes
    for node in graphlib.TopologicalSorter(before).static_order():
        found[node] = max((found[other] + 1 for other in before[node]), default=0)
    return found


def assert_sorted(order, found_levels, graph):
    expected = levels(*graph)
    assert (order.dtype, found_levels.dtype) == (np.int32, np.int32)
    assert found_levels.tolist() == expected
    assert order.tolist() == sorted(range(len(expected)), key=lambda node: (expected[node], node))


def needed(src, dst, num_nodes, targets):
    before = predecessors(src, dst, num_nodes)
    found = new = set(np.asarray(targets).tolist())
    while new:
        new = {other for node in new for other in before[node]} - found
        found |= new
    return [node in found for node in range(num_nodes)]


def depth_first(src, dst, num_nodes):
    before, after = predecessors(src, dst, num_nodes), predecessors(dst, src, num_nodes)
    order = []

    def visit(candidates):
        for node in [node for node in dict.fromkeys(candidates) if set(before[node]) <= set(order)]:
            order.append(node)
            visit(after[node])

    visit(range(num_nodes))
    return order


def from_targets(src, dst, num_nodes, targets):
    before = predecessors(src, dst, num_nodes)
    order = []

    def visit(nodes):
        for node in nodes:
            if node not in order:
                visit(before[node])
                order.append(node)

    visit(np.asarray(targets).tolist())
    return order
