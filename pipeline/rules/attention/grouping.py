"""Grouped-query attention without copies of the keys and values."""

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import DTYPES, FLOATS
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.rules.attention.operands import Operand
from burnish.pipeline.rules.attention.shapes import Shapes


def multiply_by_groups(product: Node, build: Builder) -> Value | None:
    """The rows of all the heads of a group become the rows of one matrix, which meets the shared head."""
    rows, shapes = product.inputs[0], Shapes(build)
    right = Operand(product.inputs[1], shapes)
    if right.repeats == 1 or right.is_quantized or not build.may_round(product.output, approximate=True):
        return None
    # This learns the sizes that the views before the rows leave in doubt.
    left = Operand(rows, shapes).shape
    if len(left) != len(right.shape) or left[-3] != right.shape[-3]:
        return None
    *batch, heads, length, width = left
    groups = sizes.exact_quotient(heads, right.repeats)
    if groups is None or (right.scale != 1 and rows.type.elem_type not in FLOATS):
        return None
    if right.scale != 1:
        rows = build.op("Mul", rows, build.constant(right.scale, DTYPES[rows.type.elem_type]))
    stacked = shapes.reshape(rows, (*batch, groups, right.repeats * length, width))
    result = build.op("MatMul", stacked, right.build(build))
    *batch, _, _, columns = shapes.of(result)
    return shapes.reshape(result, (*batch, heads, length, columns))
