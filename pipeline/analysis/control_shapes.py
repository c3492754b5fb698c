"""Shape rules of the operators that hold subgraphs. Their bodies have been inferred before them."""

from burnish.pipeline.analysis.registry import FRESH, shape_rule
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import NonzeroSizes
from burnish.pipeline.graph.types import TensorType, tensor_type


def _either(a: TensorType, b: TensorType) -> TensorType:
    elem_type = a.elem_type or b.elem_type
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return tensor_type(elem_type)
    return tensor_type(elem_type, [x if x == y else FRESH for x, y in zip(a.shape, b.shape, strict=True)])


@shape_rule("If")
def _if(node: Node, _: NonzeroSizes) -> list[TensorType]:
    first, second = (branch.outputs for branch in node.subgraphs)
    return [_either(a.type, b.type) for a, b in zip(first, second, strict=False)]


@shape_rule("Loop")
def _loop(node: Node, _: NonzeroSizes) -> list[TensorType]:
    results, initial = node.subgraphs[0].outputs[1:], node.inputs[2:]
    states = [_either(start.type, result.type) for start, result in zip(initial, results, strict=False)]
    return states + [tensor_type(value.type.elem_type) for value in results[len(initial) :]]


@shape_rule("Scan")
def _scan(node: Node, _: NonzeroSizes) -> list[TensorType]:
    return [tensor_type(value.type.elem_type) for value in node.subgraphs[0].outputs]
