"""Rotary position embeddings."""

from typing import NamedTuple

import numpy as np

from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.arguments import axis_of, permutation, slice_cuts
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import FLOAT, FLOAT16
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NoFusionError
from burnish.pipeline.passes.matcher import Any, Match, OneOf, Op, Through, pattern_pass, require_fusible
from burnish.pipeline.rules.patterns import fits_within, only_reader
from burnish.pipeline.rules.views import transposed

_SWAP_HEADS = (0, 2, 1, 3)
_MAX_DEPTH = 12


class _Part(NamedTuple):
    """Some indices along the last axis of a tensor."""

    whole: Value
    indices: range


def _part(node: Node, value: Value) -> _Part | None:
    whole = node.inputs[0]
    if not whole.shape or not value.shape or not isinstance(width := whole.shape[-1], int):
        return None
    last = len(whole.shape) - 1
    if node.kind == "Split" and axis_of(node, last + 1) == last:
        before = node.outputs[: node.outputs.index(value)]
        start, length = sum((each.shape or (0,))[-1] for each in before), value.shape[-1]
        return (
            _Part(whole, range(start, start + length))
            if isinstance(start, int) and isinstance(length, int)
            else None
        )
    cuts = slice_cuts(node) if node.kind == "Slice" else None
    match list(cuts.items()) if cuts else []:
        case [(axis, (int(start), int(end), step))] if axis == last and step > 0:
            return _Part(whole, range(width)[start:end:step])
    return None


def _part_of(value: Value) -> _Part | None:
    return _part(value.producer, value) if value.producer is not None else None


_CUTS = ("Slice", "Split")
x, cos, sin = Any(), Any(), Any()
first, second = Op(_CUTS, x, shared=True), Op(_CUTS, x, shared=True)
_swapped = Op(
    "Concat", Through(kinds.VIEWS, Op("Neg", Through(kinds.VIEWS, second))), Through(kinds.VIEWS, first)
)
_swapped_in_shape = Through(kinds.VIEWS, _swapped)
# With tables as wide as a head, as in Llama; and with tables half as wide.
_by_whole_heads = Op("Add", Op("Mul", _swapped_in_shape, sin), Op("Mul", x, cos))
_real = Op("Sub", Op("Mul", first, cos), Op("Mul", second, sin))
_imaginary = Op("Add", Op("Mul", first, sin), Op("Mul", second, cos))
_joined = Op("Concat", Through(kinds.VIEWS, _real), Through(kinds.VIEWS, _imaginary))


@pattern_pass(OneOf(_by_whole_heads, Through(kinds.VIEWS, _joined)), since_opset=23, late=True)
def fuse_rotary_embedding(found: Match, build: Builder) -> None:
    """Rotary embedding fusion: replaces a rotation of halves or of interleaved pairs by RotaryEmbedding.

    It needs opset 23. A rotation of only the first features of each head is fused with the rest of the head.
    """
    source, result, has_wide_tables = found[x], found.root.output, _swapped in found
    shape = source.shape
    if shape is None or len(shape) != 4 or not isinstance(width := shape[-1], int) or width % 2:
        return
    join = found.node(_swapped if has_wide_tables else _joined)
    if (is_interleaved := _is_interleaved(found, join, width)) is None:
        raise NoFusionError("it turns neither the two halves of a head nor neighbouring pairs")
    if (found[_swapped_in_shape] if has_wide_tables else result).shape != shape:
        return
    tables, partner = (found[cos], found[sin]), source if has_wide_tables else found[first]
    if not all(table.shape and table.shape[-1] != 1 and fits_within(table, partner) for table in tables):
        raise NoFusionError("its tables are not known to fit the positions and the features of its input")
    if has_wide_tables and not all(_is_doubled(table, is_interleaved, _MAX_DEPTH) for table in tables):
        raise NoFusionError("its tables are not known to hold each angle twice")
    padded = [(1, 1, 1, *(table.shape or ()))[-4:] for table in tables]
    axis = next(
        (axis for axis in (1, 2) if isinstance(shape[axis], int) and padded[0][axis] == padded[1][axis] == 1),
        None,
    )
    if axis is None or result.type.elem_type not in (FLOAT, FLOAT16):
        raise NoFusionError("its heads do not share their angles, or it is not in float32 or float16")
    source, result = _whole_heads(source, result)
    require_fusible(build, result, "RotaryEmbedding", 23)
    build.anchor = result.producer
    halves = [_half_table(build, table, source, axis, width // 2, is_interleaved) for table in tables]
    build.replace(result, _rotated(build, source, halves, axis, width, is_interleaved))


def _is_interleaved(found: Match, join: Node, width: int) -> bool | None:
    """Whether pairs are turned, or halves; None if the parts are cut or put together in another way."""
    parts = [part and part.indices for part in map(_part_of, (found[first], found[second]))]
    shapes, half = {value.shape for value in join.inputs}, found[first].shape or ()
    if len(join.inputs) != 2 or axis_of(join, join.output.type.rank) != (join.output.type.rank or 0) - 1:
        return None
    if parts == [range(width // 2), range(width // 2, width)] and shapes == {half}:
        return False
    return True if parts == [range(0, width, 2), range(1, width, 2)] and shapes == {(*half, 1)} else None


def _is_doubled(table: Value, in_pairs: bool, depth: int) -> bool:
    """Whether the last axis is certain to hold its first half twice, or each of its elements twice."""
    shape, node = table.shape, table.producer
    if shape is not None and shape[-1:] in ((), (1,)):
        return True
    if (array := table.array) is not None:
        half = array.shape[-1] // 2
        return np.array_equal(
            *((array[..., ::2], array[..., 1::2]) if in_pairs else (array[..., :half], array[..., half:]))
        )
    if shape is None or node is None or not depth or not node.inputs or not (source := node.inputs[0].shape):
        return False
    last = len(source) - 1
    if node.kind == "Concat" and axis_of(node, len(shape)) == last:
        return not in_pairs and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if node.kind in kinds.VIEWS and in_pairs and source[-1] == 2:
        return _has_equal_columns(node.inputs[0])
    if node.kind == "Tile" and not in_pairs and 2 * source[-1] == shape[-1]:
        return True
    if node.kind in kinds.ELEMENTWISE or node.kind == "Concat":
        return all(_is_doubled(value, in_pairs, depth - 1) for value in node.inputs)
    if node.kind == "Transpose":
        keeps_rows = (permutation(node) or (0,))[-1] == last
    elif node.kind == "Gather":
        keeps_rows = axis_of(node, last + 1) not in (None, last)
    elif node.kind == "Slice":
        keeps_rows = last not in (slice_cuts(node) or [last])
    else:
        keeps_rows = node.kind in kinds.VIEWS or node.kind in ("Expand", "Tile")
    return keeps_rows and source[-1] == shape[-1] and _is_doubled(node.inputs[0], in_pairs, depth - 1)


def _has_equal_columns(value: Value) -> bool:
    node = value.produced_by("Concat", "Expand", "Tile")
    if node is None or (node.inputs[0].shape or ())[-1:] != (1,):
        return False
    return node.kind != "Concat" or len(set(node.inputs)) == 1


def _whole_heads(source: Value, result: Value) -> tuple[Value, Value]:
    """Where the start of each head is cut off, turned and joined to the rest again: those heads."""
    join, turned = only_reader(result, "Concat"), _part_of(source)
    if join is None or turned is None or len(join.inputs) != 2 or join.inputs[0] is not result:
        return source, result
    rest, width = _part_of(join.inputs[1]), (turned.whole.shape or ())[-1]
    if rest is None or rest.whole is not turned.whole or axis_of(join, 4) != 3 or not isinstance(width, int):
        return source, result
    is_whole = [*turned.indices, *rest.indices] == list(range(width)) and width % 2 == 0
    return (turned.whole, join.output) if is_whole else (source, result)


def _halved(build: Builder, table: Value, half: int, in_pairs: bool) -> Value:
    """Where the angles were doubled just before their Cos or Sin, that is taken of the single ones."""
    steps, value = [], table
    while (node := value.produced_by("Cos", "Sin", "Unsqueeze")) is not None:
        steps.append(node)
        value = node.inputs[0]
    join = value.produced_by("Concat")
    if join is None or (join.inputs[0].shape or ())[-1:] != (half,):
        return build.op("Slice", table, [0], [2 * half if in_pairs else half], [-1], [1 + in_pairs])
    value = join.inputs[0]
    for node in reversed(steps):
        value = build.like(node, value, *node.inputs[1:])
    return value


def _half_table(build: Builder, table: Value, source: Value, axis: int, half: int, in_pairs: bool) -> Value:
    """A table as [batch, positions, half], since RotaryEmbedding broadcasts neither of the first two."""
    shape, wanted = (
        table.shape or (),
        [size for index, size in enumerate(source.shape or ()) if index != axis],
    )
    if shape[-1] != half:
        table = _halved(build, table, half, in_pairs)
    if len(shape) >= 4 - axis:
        table = build.op("Squeeze", table, [axis - 4])
    if (table.shape or ())[:-1] == tuple(wanted[:2]):
        return table
    leading = build.op("Gather", build.op("Shape", source), [0, 3 - axis])
    return build.op("Expand", table, build.op("Concat", leading, [1], axis=0))


def _rotated(
    build: Builder, source: Value, tables: list[Value], axis: int, width: int, in_pairs: bool
) -> Value:
    """Heads that were split off just before are turned while still joined, which spares a Transpose."""
    heads, features = (source.shape or ())[axis], (source.shape or ())[3]
    assert isinstance(heads, int)
    assert isinstance(features, int)
    attributes = {"interleaved": int(in_pairs), "rotary_embedding_dim": width if width != features else 0}
    attributes = {name: value for name, value in attributes.items() if value}
    if axis == 1 and not source.produced_by("Transpose"):
        return build.op("RotaryEmbedding", source, *tables, **attributes)
    order = _SWAP_HEADS if axis == 1 else range(4)
    joined = build.op("Reshape", transposed(build, source, order), [0, 0, heads * features])
    turned = build.op("RotaryEmbedding", joined, *tables, num_heads=heads, **attributes)
    return transposed(build, build.op("Reshape", turned, [0, 0, heads, features]), order)
