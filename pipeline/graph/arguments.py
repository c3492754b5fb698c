"""Reading an operator's arguments, whichever opset made them attributes or inputs."""

import string
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import MAX_SIZE, Dim
from burnish.pipeline.graph.types import Shape, as_numbers


def dims_argument(node: Node, name: str, index: int) -> Shape | None:
    """A list of integers that may be symbolic: empty if it is left out, None if it is unknown."""
    if name in node.op.attributes:
        return tuple(node.op.attributes[name])
    value = node.optional(index)
    if value is None:
        return ()
    if value.type.elements is None and (array := value.array) is not None and array.dtype.kind == "i":
        return tuple(array.ravel().tolist())
    return value.type.elements


def ints_argument(node: Node, name: str, index: int) -> tuple[int, ...] | None:
    """A list of integers: empty if it is left out, None if it is not constant."""
    return as_numbers(dims_argument(node, name, index))


def resolve_axes(axes: Iterable[int] | None, rank: int) -> list[int] | None:
    """The axes counted from the front; None if they are unknown, repeated or out of range."""
    if axes is None:
        return None
    resolved = [axis + rank if axis < 0 else axis for axis in axes]
    is_valid = all(0 <= axis < rank for axis in resolved) and len(set(resolved)) == len(resolved)
    return resolved if is_valid else None


def axis_of(node: Node, rank: int | None) -> int | None:
    axis: int = node.attribute("axis", 0)
    return axis % rank if rank and -rank <= axis < rank else None


def permutation(node: Node) -> tuple[int, ...] | None:
    """A Transpose's `perm`, which by default reverses the axes."""
    return _checked_permutation(node.op.attributes.get("perm"), node.inputs[0].type.rank)


@lru_cache(maxsize=1024)
def _checked_permutation(perm: tuple[int, ...] | None, rank: int | None) -> tuple[int, ...] | None:
    if perm is None:
        return None if rank is None else tuple(reversed(range(rank)))
    return perm if sorted(perm) == list(range(len(perm) if rank is None else rank)) else None


def reduced_axes(node: Node, rank: int) -> list[int] | None:
    axes = ints_argument(node, "axes", 1)
    if axes == () and not node.attribute("noop_with_empty_axes"):
        return list(range(rank))
    return resolve_axes(axes, rank)


def pad_widths(node: Node, rank: int) -> list[tuple[Dim, Dim]] | None:
    """What a Pad adds before and after each axis."""
    pads, given_axes = dims_argument(node, "pads", 1), ints_argument(node, "axes", 3)
    axes = resolve_axes(range(rank) if given_axes == () else given_axes, rank)
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return None
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for index, axis in enumerate(axes):
        widths[axis] = pads[index], pads[index + len(axes)]
    return widths


class Cut(NamedTuple):
    """What a Slice is asked to do along one axis."""

    start: Dim
    end: Dim
    step: int

    def extent(self, size: Dim) -> tuple[Dim, Dim] | None:
        """The first index and the number of elements that this takes from an axis of this size."""
        if self.step < 0:
            return self._backward_extent(size)
        if isinstance(size, int) and isinstance(self.start, int) and isinstance(self.end, int):
            taken = range(size)[self.start : self.end : self.step]
            return taken.start, len(taken)
        first, stop = _clamp(self.start, size), _clamp(self.end, size)
        if first is None or stop is None:
            return None
        return first, sizes.ceil_divide(sizes.maximum(stop - first, 0), self.step)

    def _backward_extent(self, size: Dim) -> tuple[Dim, Dim] | None:
        start, end, step = self
        # onnxruntime reads a huge end as "to the far end" even backwards, which the standard does not.
        if not isinstance(start, int) or not isinstance(end, int) or end >= MAX_SIZE:
            return None
        if not isinstance(size, int):
            is_whole = (start == -1 or start >= MAX_SIZE) and end <= -MAX_SIZE
            return (size - 1, sizes.ceil_divide(size, -step)) if is_whole else None
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        stop = min(max(end + size if end < 0 else end, -1), size - 1)
        return first, len(range(first, stop, step))

    def keeps_all(self, size: Dim | None) -> bool:
        """Whether every element is kept, in order."""
        if size is None:
            return self.step == 1 and self.start == 0 and sizes.lower(self.end) >= MAX_SIZE
        return (self.step == 1 or size == 1) and self.extent(size) == (0, size)


def _clamp(index: Dim, size: Dim) -> Dim | None:
    is_dynamic = not isinstance(size, int)
    if sizes.is_data(index):
        return None
    if sizes.lower(index) >= 0:
        return size if is_dynamic and sizes.lower(index) >= MAX_SIZE else sizes.minimum(index, size)
    if sizes.upper(index) < 0:
        return 0 if is_dynamic and sizes.upper(index) <= -MAX_SIZE else sizes.maximum(size + index, 0)
    return 0 if size + index == 0 else None


def slice_cuts(node: Node) -> dict[int, Cut] | None:
    """A Slice's cuts by axis. An axis is negative only if the rank is unknown."""
    starts, ends = dims_argument(node, "starts", 1), dims_argument(node, "ends", 2)
    axes, steps = slice_axes(node), ints_argument(node, "steps", 4)
    if starts is None or ends is None or axes is None or steps is None or 0 in steps:
        return None
    steps = steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    return dict(zip(axes, map(Cut, starts, ends, steps), strict=True))


def slice_axes(node: Node) -> list[int] | None:
    axes, rank = ints_argument(node, "axes", 3), node.inputs[0].type.rank
    if axes == ():
        starts = dims_argument(node, "starts", 1)
        axes = None if starts is None else tuple(range(len(starts)))
    if axes is None:
        return None
    return list(axes) if rank is None else resolve_axes(axes, rank)


def einsum_terms(node: Node) -> list[str] | None:
    """A letter for each axis of an Einsum's inputs and output. None if one repeats, or a rank is unknown."""
    operands, _, output = node.attribute("equation").replace(" ", "").partition("->")
    unused = "".join(sorted(set(string.ascii_letters) - set(operands)))
    ranks = [value.type.rank for value in (*node.inputs, node.output)]
    terms = [
        term.replace("...", unused[: max((rank or 0) - len(term) + 3, 0)][::-1])
        for term, rank in zip((*operands.split(","), output), ranks, strict=False)
    ]
    return terms if [len(set(term)) if term.isalpha() else -1 for term in terms] == ranks else None
