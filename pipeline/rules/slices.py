"""These passes remove and merge Slice, Gather and Pad nodes."""

import itertools
from operator import attrgetter

import numpy as np

from burnish.pipeline.analysis.quantized import is_unit
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.arguments import Cut, axis_of, ints_argument, pad_widths, slice_cuts
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NodeResult, Outcome, node_pass
from burnish.pipeline.rules.patterns import MAX_SIBLINGS, only_reader, same_shape, split

_END = 2**63 - 1
_FIRST = -(2**63)


def _real_cuts(node: Node) -> dict[int, Cut] | None:
    """A Slice's cuts, without those that keep everything."""
    cuts, shape = slice_cuts(node), node.inputs[0].shape
    if cuts is None:
        return None
    return {
        axis: cut for axis, cut in cuts.items() if not cut.keeps_all(None if shape is None else shape[axis])
    }


def _slice(build: Builder, source: Value, cuts: dict[int, Cut]) -> Value | None:
    """A Slice with these cuts, if they are constant."""
    axes = sorted(cuts)
    starts, ends, steps = (
        [n for axis in axes if isinstance(n := cuts[axis][part], int)] for part in range(3)
    )
    if not len(starts) == len(ends) == len(axes):
        return None
    if build.opset < 10:
        return build.op("Slice", source, starts=starts, ends=ends, axes=axes)
    return build.op("Slice", source, starts, ends, axes, steps)


@node_pass("Slice")
def remove_trivial_slices(node: Node, build: Builder) -> NodeResult:
    """Removes a Slice that keeps its whole input in order."""
    source = node.inputs[0]
    if same_shape(source, node.output) and ints_argument(node, "steps", 4) in ((), (1,)):
        return source
    cuts = _real_cuts(node)
    return Outcome.SHAPES_UNKNOWN if cuts is None else None if cuts else node.inputs[0]


@node_pass("Slice")
def make_slice_bounds_constant(node: Node, build: Builder) -> Value | None:
    """Replaces a computed Slice bound with a constant, if its distance from the end of the axis is fixed."""
    shape = node.inputs[0].shape
    if all(value.constant is not None or value.name == "" for value in node.inputs[1:]):
        return None
    if shape is None or not (cuts := _real_cuts(node)) or any(cut.step < 0 for cut in cuts.values()):
        return None
    fixed = {
        axis: Cut(_from_the_end(cut.start, shape[axis]), _from_the_end(cut.end, shape[axis]), cut.step)
        for axis, cut in cuts.items()
    }
    return _slice(build, node.inputs[0], fixed)


def _from_the_end(index: Dim, size: Dim) -> Dim:
    if isinstance(index, int) or sizes.lower(index) < 0 or not isinstance(distance := index - size, int):
        return index
    return distance if distance < 0 else _END


@node_pass("Slice", fusion=True)
def merge_slices(node: Node, build: Builder) -> Value | None:
    """Merges consecutive Slices into one."""
    inner = node.inputs[0].only_from("Slice")
    if inner is None or (cuts := _merged_cuts(inner, node)) is None:
        return None
    return _slice(build, inner.inputs[0], cuts)


def _merged_cuts(inner: Node, node: Node) -> dict[int, Cut] | None:
    if not (first := _real_cuts(inner)) or not (second := _real_cuts(node)):
        return None
    source, cuts = inner.inputs[0], first | second
    # Where the rank is unknown, a negative axis may be any other.
    if min(cuts) < 0 <= max(cuts):
        return None
    for axis in first.keys() & second.keys():
        if source.shape is None or (both := _compose(first[axis], second[axis], source.shape[axis])) is None:
            return None
        cuts[axis] = both
    return cuts if all(isinstance(bound, int) for cut in cuts.values() for bound in cut) else None


def _compose(first: Cut, second: Cut, size: Dim) -> Cut | None:
    outer = first.extent(size)
    inner = outer and second.extent(outer[1])
    if outer is None or inner is None or not isinstance(size, int):
        return None
    start, count, step = outer[0] + inner[0] * first.step, inner[1], first.step * second.step
    if not isinstance(start, int) or not isinstance(count, int) or abs(step) > sizes.MAX_SIZE:
        return None
    end = start + count * step
    return Cut(start, end if end >= 0 else _FIRST, step) if count else Cut(0, 0, 1)


@node_pass("Slice", fusion=True)
def split_for_slices(node: Node, build: Builder) -> None:
    """Replaces Slices that together cover one axis of a tensor with a Split."""
    source = node.inputs[0]
    if not 1 < source.uses <= MAX_SIBLINGS or (own := _stretch(node)) is None:
        return
    axis = own[0]
    siblings = [
        n
        for n in source.readers()
        if n.op.kind == "Slice" and n.graph is node.graph and n.inputs[0] is source
    ]
    by_start = {
        found[1]: (n, found[2]) for n in (*siblings, node) if (found := _stretch(n)) and found[0] == axis
    }
    parts: list[tuple[Node, int]] = []
    offset = 0
    while offset in by_start:
        parts.append(by_start[offset])
        offset += parts[-1][1]
    if len(parts) < 2 or offset != (source.shape or ())[axis]:
        return
    if any(is_unit(part) for part, _ in parts):
        return
    # A Split saves a node for each part but one. Merging saves one for each Slice that follows a part.
    if sum(_merges_with_reader(part) for part, _ in parts) >= len(parts) - 1:
        return
    build.anchor = min((part for part, _ in parts), key=attrgetter("position"))
    for (part, _), output in zip(parts, split(build, source, axis, [n for _, n in parts]), strict=True):
        build.replace(part.output, output)


def _merges_with_reader(part: Node) -> bool:
    reader = only_reader(part.output, "Slice")
    return reader is not None and reader.inputs[0] is part.output and _merged_cuts(part, reader) is not None


def _stretch(node: Node) -> tuple[int, int, int] | None:
    """The axis, start and length of a Slice that takes one unbroken part of one axis."""
    cuts, shape = _real_cuts(node), node.inputs[0].shape
    if shape is None or cuts is None or len(cuts) != 1:
        return None
    ((axis, cut),) = cuts.items()
    match cut.extent(shape[axis]):
        case (int(start), int(length)) if cut.step == 1 and length:
            return axis, start, length
    return None


@node_pass("Gather")
def remove_trivial_gathers(node: Node, build: Builder) -> Value | None:
    """Removes a Gather that takes every index in order."""
    source, indices = node.inputs
    axis = axis_of(node, source.type.rank)
    if axis is None or not same_shape(source, node.output):
        return None
    if (array := indices.array) is not None:
        return source if np.array_equal(array, np.arange(array.size)) else None
    counting = indices.produced_by("Range")
    bounds = [value.type.numbers for value in counting.inputs[::2]] if counting else None
    return source if bounds == [(0,), (1,)] else None


@node_pass("Pad")
def remove_trivial_pads(node: Node, build: Builder) -> Value | None:
    """Removes a Pad whose widths are all 0."""
    source = node.inputs[0]
    widths = None if source.shape is None else pad_widths(node, len(source.shape))
    return source if widths is not None and not any(itertools.chain(*widths)) else None
