"""Small questions that many rules ask about values, and ways to spell an operator at any opset."""

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import signature
from burnish.pipeline.graph.types import FLOATS, Array
from burnish.pipeline.passes.builder import Builder

MAX_SIBLINGS = 64
"""A rule looks among a value's readers only if it has at most this many, so that time stays linear."""


def scalar(value: Value | None) -> Any:
    """The number in a constant with one element, or else None."""
    if value is None or value.constant is None or value.constant.size != 1:
        return None
    array = value.array
    return None if array is None else array.item()


def uniform(value: Value) -> Any:
    """The number that fills a constant, or else None."""
    if value.constant is None or (array := value.array) is None or not array.size:
        return None
    first = array.item(0)
    return first if first == array.item(-1) and (array.size <= 2 or (array == first).all()) else None


def is_power_of_two(number: float) -> bool:
    """Whether multiplying a float32 of ordinary size by this number is exact."""
    mantissa, exponent = math.frexp(number)
    return abs(mantissa) == 0.5 and abs(exponent) <= 32


def only_reader(value: Value, *kinds: str) -> Node | None:
    """The node that reads a value, if it is read just once and by one of these standard operators."""
    return reader if value.uses == 1 and (reader := value.readers()[0]).op.kind in kinds else None


def constant_operand(node: Node) -> tuple[Value, Value] | None:
    """The variable and the constant input of a node that has one of each, in either order."""
    first, second = node.inputs
    if first.constant is None:
        return None if second.constant is None else (first, second)
    return (second, first) if second.constant is None else None


def scalar_operand(node: Node | None) -> tuple[Value, float] | None:
    """Like `constant_operand`, for one number that comes second unless the order does not matter."""
    if node is None or (operands := constant_operand(node)) is None:
        return None
    variable, constant = operands
    if variable is not node.inputs[0] and node.op.kind not in ("Add", "Max", "Min", "Mul"):
        return None
    number = scalar(constant)
    return (variable, number) if number is not None and fits_within(constant, variable) else None


def same_shape(a: Value, b: Value) -> bool:
    return a.shape is not None and a.shape == b.shape


def fits_within(small: Value, large: Value) -> bool:
    """Whether broadcasting `small` with `large` is certain to leave the shape of `large`."""
    inner, outer = small.shape, large.shape
    if inner is None or outer is None:
        return inner == ()
    return len(inner) <= len(outer) and all(
        size in (1, other) for size, other in zip(reversed(inner), reversed(outer), strict=False)
    )


def float_array(value: Value | None) -> Array | None:
    """The elements of a constant of a float type."""
    return value.array if value is not None and value.type.elem_type in FLOATS else None


def is_movable(value: Value) -> bool:
    """Whether every operator that only moves or measures elements takes this type.

    Floats of 8 bits and integers of 4 came later, and have only some of them.
    """
    return value.type.elem_type <= TensorProto.BFLOAT16


def is_before(value: Value, node: Node) -> bool:
    """Whether a node may read a value that it does not read yet: it is in scope, and makes no cycle."""
    producer = value.producer
    if producer is None:
        return value.uses > 0
    return producer.alive and producer.graph is node.graph and producer.position < node.position


def with_axes(build: Builder, kind: str, source: Value, axes: Sequence[int], **attributes: Any) -> Value:
    """An operator whose axes are an attribute in old opsets and the second input in new ones."""
    if takes_attribute(build, kind, "axes"):
        return build.op(kind, source, axes=[*axes], **attributes)
    return build.op(kind, source, [*axes], **attributes)


def split(build: Builder, source: Value, axis: int, lengths: list[int]) -> list[Value]:
    if takes_attribute(build, "Split", "split"):
        return build.ops("Split", len(lengths), source, axis=axis, split=lengths)
    return build.ops("Split", len(lengths), source, lengths, axis=axis)


def takes_attribute(build: Builder, kind: str, name: str) -> bool:
    known = signature("", kind, build.opset)
    return known is not None and name in known.attribute_types
