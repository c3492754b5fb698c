"""What a run of views and Transposes does to a tensor's elements, and the fewest nodes that do it.

The tensor is cut into factors. A view regroups them, and only a Transpose changes their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import Shape

Step = tuple[Shape | None, tuple[int, ...] | None]
"""A Transpose's input shape and permutation, where they are known."""


@dataclass(eq=False)
class _Factor:
    size: Dim


@dataclass(frozen=True)
class Route:
    """View the source in `shape`, transpose that by `perm`, and view the outcome in the final shape."""

    shape: Shape
    perm: tuple[int, ...]

    def node_count(self, source: Shape, result: Shape) -> int:
        if self.perm == tuple(range(len(self.perm))):
            return int(source != result)
        return 1 + (self.shape != source) + (tuple(self.shape[axis] for axis in self.perm) != result)


@lru_cache(maxsize=1024)
def shortest_route(source: Shape, transposes: tuple[Step, ...], result: Shape) -> Route | None:
    """Cached, since every layer of a model asks the same."""
    rearrangement = _Rearrangement(source)
    for shape, perm in transposes:
        if shape is None or perm is None or not rearrangement.transpose(shape, perm):
            return None
    return rearrangement.best_route(result)


class _Rearrangement:
    def __init__(self, source: Shape) -> None:
        self._source = source
        self._stored = [_Factor(size) for size in source if size != 1]
        """The factors in the order that they have in the source."""
        self._current = list(self._stored)

    def transpose(self, shape: Shape, perm: Sequence[int]) -> bool:
        """Follow a Transpose of the tensor, viewed in this shape; say whether that could be done."""
        pending, axes = self._current[::-1], []
        for size in shape:
            if (factors := self._take(pending, size)) is None:
                return False
            axes.append(factors)
        self._current = [factor for axis in perm for factor in axes[axis]]
        return not pending

    def _take(self, pending: list[_Factor], wanted: Dim) -> list[_Factor] | None:
        taken = []
        while wanted != 1 and pending:
            factor = pending.pop()
            place = self._stored.index(factor)
            if (rest := sizes.exact_quotient(wanted, factor.size)) is not None:
                taken.append(factor)
                wanted = rest
            elif (rest := sizes.exact_quotient(factor.size, wanted)) is not None:
                factor.size = wanted
                pending += (_Factor(rest), factor)
                self._stored.insert(place + 1, pending[-2])
            elif pending and self._stored[place + 1 : place + 2] == pending[-1:]:
                pending[-1].size *= self._stored.pop(place).size
            else:
                return None
        return taken if wanted == 1 else None

    def best_route(self, result: Shape) -> Route:
        runs: list[list[int]] = []
        for place in map(self._stored.index, self._current):
            if runs and runs[-1][-1] + 1 == place:
                runs[-1].append(place)
            else:
                runs.append([place])
        if len(runs) <= 1:
            return Route(result, tuple(range(len(result))))
        moved = [sizes.product(self._stored[place].size for place in run) for run in runs]
        origins = sorted(range(len(runs)), key=runs.__getitem__)
        plain = Route(tuple(moved[run] for run in origins), inverse(origins))
        routes = []
        if (perm := _whole_axes(self._source, plain.shape, plain.perm, result)) is not None:
            routes.append(Route(self._source, perm))
        if (perm := _whole_axes(result, tuple(moved), tuple(origins), self._source)) is not None:
            routes.append(Route(tuple(result[axis] for axis in perm), inverse(perm)))
        return min([*routes, plain], key=lambda route: route.node_count(self._source, result))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def _whole_axes(shape: Shape, runs: Shape, order: tuple[int, ...], goal: Shape) -> tuple[int, ...] | None:
    """The permutation of `shape` that puts its runs in this order, if each run is made of whole axes.

    Axes of size 1 may go anywhere, so they go where `goal` has them.
    """
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] != 1]
    groups: list[list[int]] = []
    for size in runs:
        groups.append([])
        while sizes.product(shape[axis] for axis in groups[-1]) != size:
            if not axes:
                return None
            groups[-1].append(axes.pop())
    if axes:
        return None
    perm = [axis for run in order for axis in groups[run]]
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    places = [axis for axis, size in enumerate(goal) if size == 1]
    for axis, place in zip(ones, places if len(places) == len(ones) else ones, strict=True):
        perm.insert(place, axis)
    return tuple(perm)
