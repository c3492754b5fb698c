"""The order of a graph's nodes, from its dependencies as arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from burnish import kernels
from burnish.kernels.memory import gathered
from burnish.kernels.threads import in_parallel, parts_for
from burnish.pipeline.errors import BadInputError, ConversionError
from burnish.pipeline.io.read.columns import Columns, Mask
from burnish.pipeline.io.wire.fields import Ints
from burnish.pipeline.options import Device, Order
from burnish.pipeline.report import Sorting

_NODES_NAMED_IN_A_CYCLE = 12
_WIDTHS_REPORTED = 64


@dataclass(frozen=True)
class Dependencies:
    """An edge from `src[i]` to `dst[i]` wherever one node reads what another computes."""

    src: Ints
    dst: Ints
    node_count: int
    input_readers: Ints

    @classmethod
    def of(cls, columns: Columns, is_weight: Mask) -> Dependencies:
        values, rows = columns.uses()
        producers = gathered(columns.producers, values)
        is_input = np.zeros(len(columns.producers), np.bool_)
        is_input[columns.input_ids] = is_input[columns.free_ids] = True
        is_input[is_weight] = False
        is_computed = producers >= 0
        others = np.flatnonzero(~is_computed)
        input_readers = rows[others[is_input[values[others]]]]
        return cls(producers[is_computed], rows[is_computed], columns.node_count, input_readers)

    @cached_property
    def is_in_order(self) -> bool:
        return bool((self.src < self.dst).all())

    def needed_by(self, roots: Ints, device: Device) -> Mask:
        """The roots and all that they depend on, in a graph without cycles."""
        is_read = np.zeros(self.node_count, np.bool_)
        is_read[self.src] = is_read[roots] = True
        if is_read.all():
            return is_read
        is_needed: Mask = kernels.reachable(self.src, self.dst, self.node_count, roots, device)
        return is_needed

    def sort(self, device: Device) -> kernels.Toposort:
        try:
            return kernels.toposort(self.src, self.dst, self.node_count, device=device)
        except kernels.DeviceError as error:
            raise ConversionError(str(error)) from error

    def arrange(self, order: Order, levels: Ints) -> Ints:
        """The nodes in the order asked for."""
        if order != "bfs":
            return self.depth_first(order)
        follows_inputs = kernels.reachable(self.dst, self.src, self.node_count, self.input_readers, "cpu")
        return np.argsort(2 * levels.astype(np.int64) + ~follows_inputs, kind="stable").astype(np.int32)

    def depth_first(self, order: Order) -> Ints:
        """From the sources for `dfs`, and for `keep` from each node in its stored order."""
        graph = self.src, self.dst, self.node_count
        if order == "dfs":
            return kernels.depth_first_order(*graph)
        stored = np.arange(self.node_count, dtype=np.int32)
        return stored if self.is_in_order else kernels.order_from_targets(*graph, stored)


def weight_mask(columns: Columns, outer: Mask | bool = False) -> Mask:
    """Which of a graph's values are initializers, given which of its `free_ids` are."""
    is_weight = np.zeros(len(columns.producers), np.bool_)
    is_weight[columns.initializer_ids], is_weight[columns.free_ids] = True, outer
    return is_weight


def sort_columns(columns: Columns, device: Device) -> kernels.Toposort:
    """Sort stored graphs by level, refusing one that has a cycle."""
    with _naming_cycles(columns):
        return Dependencies.of(columns, weight_mask(columns)).sort(device)


def arrange_columns(
    columns: Columns, dependencies: Dependencies, device: Device, order: Order
) -> tuple[kernels.Toposort, Ints]:
    """The level sort, and the nodes graph by graph in the order asked for."""
    with _naming_cycles(columns):
        if order == "bfs" or parts_for(columns.node_count) == 1 or dependencies.is_in_order:
            sort = dependencies.sort(device)
            rows = dependencies.arrange(order, sort.levels)
        else:
            # A depth-first search cannot be shared among threads, but it needs no levels.
            tasks: list[tuple[Any, ...]] = [(dependencies.sort, device), (dependencies.depth_first, order)]
            sort, rows = in_parallel(operator.call, tasks)
    return sort, rows[columns.node_graphs[rows].argsort(kind="stable")] if columns.graph_count > 1 else rows


@contextmanager
def _naming_cycles(columns: Columns) -> Iterator[None]:
    try:
        yield
    except kernels.CycleError as error:
        raise cycle_error([columns.describe_node(row) for row in shown_part(error.cycle)], error) from error


def shown_part(cycle: list[int]) -> list[int]:
    return cycle[:_NODES_NAMED_IN_A_CYCLE]


def cycle_error(names: list[str], error: kernels.CycleError) -> BadInputError:
    hidden = len(error.cycle) - len(names)
    steps = [*names, *([f"({hidden:,} more)"] if hidden else []), names[0]]
    return BadInputError(f"the graph has a cycle: {' -> '.join(steps)}")


def describe_sorting(sort: kernels.Toposort, levels: Ints) -> Sorting:
    """What a report says of where a sort ran, and of the result's levels."""
    widths = np.bincount(levels)
    shown = widths
    if len(widths) > _WIDTHS_REPORTED:
        shown = np.maximum.reduceat(widths, np.arange(_WIDTHS_REPORTED) * len(widths) // _WIDTHS_REPORTED)
    return Sorting(
        device=sort.device,
        reason=sort.reason,
        levels=len(widths),
        widest_level=int(widths.max(initial=0)),
        widths=tuple(shown.tolist()),
    )
