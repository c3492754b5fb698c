"""Shape rules of the operators that create, measure or move elements."""

import math

from burnish.pipeline.analysis.registry import FRESH, as_size, broadcast_shapes, like_input, shape_rule
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.arguments import (
    axis_of,
    dims_argument,
    ints_argument,
    pad_widths,
    permutation,
    resolve_axes,
    slice_axes,
    slice_cuts,
)
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import FLOAT, INT64, Shape, TensorType, tensor_type


@shape_rule("Shape")
def _shape(node: Node, _: NonzeroSizes) -> TensorType:
    shape = node.inputs[0].shape
    if shape is None:
        return tensor_type(INT64, [FRESH])
    part = shape[node.attribute("start", 0) : node.attribute("end")]
    return tensor_type(INT64, [len(part)], part)


@shape_rule("Size")
def _size(node: Node, _: NonzeroSizes) -> TensorType:
    shape = node.inputs[0].shape
    return tensor_type(INT64, [], None if shape is None else [sizes.product(shape)])


@shape_rule("Reshape")
def _reshape(node: Node, nonzero: NonzeroSizes) -> TensorType:
    source, target = node.inputs[0].shape, node.inputs[1].type.elements
    if target is None:
        return like_input(node, None)
    copies_zeros, always_runs = not node.attribute("allowzero"), node.graph.parent is None
    if copies_zeros and always_runs and source is not None:
        # Reshape fails when it must copy a size that is not there.
        for size in target[len(source) :]:
            nonzero.add(size)
    # A computed size that turns out to be 0 copies one instead. That changes the number of elements, and
    # so fails, unless a -1 or another 0 makes up for it.
    may_go_unnoticed = sum(size == -1 or size not in nonzero for size in target) > 1
    shape: list[Dim] = []
    for axis, size in enumerate(target):
        copied = FRESH if source is None else source[axis] if axis < len(source) else size
        if size == 0 and copies_zeros:
            size = copied
        elif sizes.lower(size) < 0 or (
            copies_zeros and may_go_unnoticed and size not in nonzero and not _vanish_together(size, copied)
        ):
            size = FRESH
        shape.append(size)
    if target.count(-1) == 1:
        rest = target.index(-1)
        others = shape[:rest] + shape[rest + 1 :]
        if source is not None and FRESH not in others:
            shape[rest] = as_size(_remaining_size(source, others))
        if copies_zeros and always_runs:
            # Reshape fails when it must divide by zero.
            for size in others:
                if size is not FRESH:
                    nonzero.add(size)
    if source is not None and FRESH not in shape:
        counts = sizes.product(source), sizes.product(shape)
        if counts[0] != counts[1] and isinstance(counts[0], int) and isinstance(counts[1], int):
            return like_input(node, None)
    return like_input(node, shape)


def _vanish_together(size: Dim, copied: Dim) -> bool:
    """Whether `copied` is 0 whenever `size` is."""
    if sizes.exact_quotient(copied, size) is not None:
        return True
    return isinstance(sizes.exact_quotient(size, copied), int)


def _remaining_size(source: Shape, taken: list[Dim]) -> Dim | None:
    left, divisors = list(source), []
    for size in taken:
        if size in left and size != 0:
            left.remove(size)
        else:
            divisors.append(size)
    return sizes.quotient(sizes.product(left), sizes.product(divisors))


@shape_rule("Flatten")
def _flatten(node: Node, _: NonzeroSizes) -> TensorType:
    shape, axis = node.inputs[0].shape, node.attribute("axis")
    if shape is None or abs(axis) > len(shape):
        return like_input(node, [FRESH, FRESH])
    return like_input(node, [sizes.product(shape[:axis]), sizes.product(shape[axis:])])


@shape_rule("Squeeze")
def _squeeze(node: Node, _: NonzeroSizes) -> TensorType:
    source = node.inputs[0].type
    if source.shape is None:
        return like_input(node, None)
    if node.optional(1) is None and "axes" not in node.op.attributes:
        is_certain = all(isinstance(size, int) or size.lower > 1 for size in source.shape)
        return like_input(node, [size for size in source.shape if size != 1] if is_certain else None)
    axes = resolve_axes(ints_argument(node, "axes", 1), len(source.shape))
    if not axes or any(isinstance(source.shape[axis], int) and source.shape[axis] != 1 for axis in axes):
        return like_input(node, None)
    return like_input(node, [size for axis, size in enumerate(source.shape) if axis not in axes])


@shape_rule("Unsqueeze")
def _unsqueeze(node: Node, _: NonzeroSizes) -> TensorType:
    source, given = node.inputs[0].shape, ints_argument(node, "axes", 1)
    if source is None or given is None or (axes := resolve_axes(given, len(source) + len(given))) is None:
        return like_input(node, None)
    shape = list(source)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return like_input(node, shape)


@shape_rule("Transpose")
def _transpose(node: Node, _: NonzeroSizes) -> TensorType:
    shape, perm = node.inputs[0].shape, permutation(node)
    if perm is None:
        return like_input(node, None)
    return like_input(node, [FRESH if shape is None else shape[axis] for axis in perm])


@shape_rule("Concat")
def _concat(node: Node, _: NonzeroSizes) -> TensorType:
    elem_type = max(value.type.elem_type for value in node.inputs)
    shapes = [value.shape for value in node.inputs if value.shape is not None]
    axis = axis_of(node, len(shapes[0])) if len({len(shape) for shape in shapes}) == 1 else None
    if axis is None:
        return tensor_type(elem_type)
    filled = [shape for shape in shapes if 0 not in shape] or shapes
    result = [min(column, key=_vagueness) for column in zip(*filled, strict=True)]
    result[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(node.inputs) else FRESH
    return tensor_type(elem_type, result)


def _vagueness(size: Dim) -> int:
    return 0 if isinstance(size, int) else 1 + size.opaque


@shape_rule("Split")
def _split(node: Node, _: NonzeroSizes) -> list[TensorType]:
    shape, count = node.inputs[0].shape, len(node.outputs)
    axis = axis_of(node, node.inputs[0].type.rank)
    if shape is None or axis is None:
        return [like_input(node, None)] * count
    parts = dims_argument(node, "split", 1)
    if parts == ():
        part = sizes.ceil_divide(shape[axis], count)
        parts = (*[part] * (count - 1), shape[axis] - part * (count - 1))
    lengths = [*map(as_size, parts)] if parts is not None and len(parts) == count else [FRESH] * count
    return [like_input(node, (*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]


@shape_rule("Slice")
def _slice(node: Node, _: NonzeroSizes) -> TensorType:
    source, axes = node.inputs[0].shape, slice_axes(node)
    if source is None:
        return like_input(node, None)
    shape, cuts = list(source), slice_cuts(node)
    for axis in range(len(shape)) if axes is None else axes:
        extent = None if cuts is None else cuts[axis].extent(source[axis])
        shape[axis] = FRESH if extent is None else extent[1]
    return like_input(node, shape)


@shape_rule("Gather")
def _gather(node: Node, _: NonzeroSizes) -> TensorType:
    shape, indices = node.inputs[0].shape, node.inputs[1].shape
    axis = axis_of(node, node.inputs[0].type.rank)
    if shape is None or indices is None or axis is None:
        return like_input(node, None)
    return like_input(node, shape[:axis] + indices + shape[axis + 1 :])


@shape_rule("GatherElements")
def _gather_elements(node: Node, _: NonzeroSizes) -> TensorType:
    return like_input(node, node.inputs[1].shape)


@shape_rule("Expand")
def _expand(node: Node, _: NonzeroSizes) -> TensorType:
    source, target = node.inputs[0].shape, node.inputs[1].type.elements
    if source is None or target is None:
        return like_input(node, None)
    # An arbitrary integer may be 1, so it needs a symbol that takes part in broadcasting.
    wanted = tuple(sizes.maximum(size, 0) for size in target)
    return like_input(
        node, None if any(sizes.upper(size) < 0 for size in target) else broadcast_shapes([source, wanted])
    )


@shape_rule("Tile")
def _tile(node: Node, _: NonzeroSizes) -> TensorType:
    shape, repeats = node.inputs[0].shape, node.inputs[1].type.elements
    if shape is None or repeats is None or len(repeats) != len(shape):
        return like_input(node, None if shape is None else [FRESH] * len(shape))
    counts = map(as_size, repeats)
    return like_input(
        node, [FRESH if n is FRESH else size * n for size, n in zip(shape, counts, strict=True)]
    )


@shape_rule("Pad")
def _pad(node: Node, _: NonzeroSizes) -> TensorType:
    shape = node.inputs[0].shape
    if shape is None:
        return like_input(node, None)
    widths = pad_widths(node, len(shape))
    if widths is None:
        return like_input(node, [FRESH] * len(shape))
    return like_input(
        node,
        [
            FRESH if any(map(sizes.is_data, width)) else as_size(size + sum(width))
            for size, width in zip(shape, widths, strict=True)
        ],
    )


@shape_rule("ConstantOfShape")
def _constant_of_shape(node: Node, _: NonzeroSizes) -> TensorType:
    target, fill = node.inputs[0].type.elements, node.attribute("value")
    return tensor_type(
        FLOAT if fill is None else fill.data_type, None if target is None else [*map(as_size, target)]
    )


@shape_rule("Range")
def _range(node: Node, _: NonzeroSizes) -> TensorType:
    match [value.type.elements for value in node.inputs]:
        case [(start,), (limit,), (int(delta),)] if delta and not sizes.is_data(start):
            distance = limit - start if delta > 0 else start - limit
            if start == 0 or not sizes.is_data(limit):
                return like_input(node, [sizes.ceil_divide(sizes.maximum(distance, 0), abs(delta))])
    numbers = [
        array.item() for value in node.inputs if (array := value.array) is not None and array.size == 1
    ]
    # With fractions, the count depends on the precision that a runtime divides in.
    if len(numbers) == 3 and numbers[2] and all(abs(n) < 2**24 and n == int(n) for n in numbers):
        return like_input(node, [max(math.ceil((numbers[1] - numbers[0]) / numbers[2]), 0)])
    return like_input(node, [FRESH])
