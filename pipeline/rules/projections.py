"""This pass merges linear layers that read one value, such as the queries, keys and values of attention."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import Array
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import MAX_SIBLINGS, constant_operand, float_array, only_reader, split

_MOST_IN_ONE_LAYER = 4
"""More projections of a sequence serve several layers, as the keys and values of cross-attention do."""
_MOST_CACHED_ELEMENTS = 2**19


class _Projection(NamedTuple):
    product: Node
    result: Value
    weight: Array
    """Inputs by outputs."""
    bias: Array | None
    constants: tuple[Value, ...]


def _projection(node: Node) -> _Projection | None:
    weight, bias, result = node.inputs[1], node.optional(2), node.output
    weights = float_array(weight)
    if weights is None or weights.ndim != 2 or not weights.size or node.attribute("transA"):
        return None
    if node.attribute("alpha", 1) != 1 or node.attribute("beta", 1) != 1:
        return None
    weights = weights.T if node.attribute("transB") else weights
    if bias is None and (addition := only_reader(result, "Add")) is not None:
        operands = constant_operand(addition)
        if operands is not None and operands[1].shape == weights.shape[1:] and addition.graph is node.graph:
            bias, result = operands[1], addition.output
    if bias is None:
        return _Projection(node, result, weights, None, (weight,))
    biases = float_array(bias)
    is_plain = biases is not None and biases.shape == weights.shape[1:]
    return _Projection(node, result, weights, biases, (weight, bias)) if is_plain else None


def _leaves_the_caches(source: Value, group: list[_Projection], sibling_count: int) -> bool:
    """Split's copy of such a result costs more than the merge saves: 3 to 5% of Whisper's time."""
    leading = (source.type.shape or ())[:-1]
    rows = math.prod(size for size in leading if isinstance(size, int))
    if rows * sum(each.weight.shape[1] for each in group) > _MOST_CACHED_ELEMENTS:
        return True
    return sibling_count > _MOST_IN_ONE_LAYER and len(leading) > 1


@node_pass("Gemm", "MatMul", fusion=True)
def merge_projections(node: Node, build: Builder) -> None:
    """Horizontal fusion: merges MatMuls or Gemms of one value with constant weights into one, and a Split."""
    source = node.inputs[0]
    if not 1 < source.uses <= MAX_SIBLINGS or source.type.rank is None:
        return
    siblings = [
        n
        for n in source.readers()
        if n.op.kind == node.op.kind and n.graph is node.graph and n.inputs[0] is source
    ]
    if len(siblings) < 2 or (own := _projection(node)) is None:
        return
    siblings.sort(key=attrgetter("position"))
    group = [
        each
        for each in map(_projection, siblings)
        if each and (each.bias is None) == (own.bias is None) and len(each.weight) == len(own.weight)
    ]
    nodes_each = 1 + (own.result is not node.output)
    if len(group) * nodes_each <= nodes_each + 1 or _leaves_the_caches(source, group, len(siblings)):
        return
    biases = [each.bias for each in group if each.bias is not None]
    nbytes = sum(each.weight.nbytes for each in group) + sum(bias.nbytes for bias in biases)
    consumed = [value for each in group for value in each.constants]
    if not build.budget.allows(nbytes, consumed):
        return
    if not all(build.may_round(each.result, approximate=True) for each in group):
        return
    build.budget.spend(nbytes, consumed)
    build.anchor = group[0].product
    merged = build.op("MatMul", source, np.concatenate([each.weight for each in group], axis=1))
    if biases:
        merged = build.op("Add", merged, np.concatenate(biases))
    parts = split(build, merged, source.type.rank - 1, [each.weight.shape[1] for each in group])
    for each, part in zip(group, parts, strict=True):
        build.replace(each.result, part)
