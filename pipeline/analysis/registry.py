"""The table of shape rules, and what they share."""

from collections.abc import Callable, Iterable, Sequence

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import Shape, TensorType, tensor_type

FRESH = sizes.unknown_size()
"""In a rule's answer, a size that is not known. Each node gets a symbol of its own in its place."""

ShapeRule = Callable[[Node, NonzeroSizes], TensorType | list[TensorType] | None]
"""Gives a node's output types from its operator and input types alone; None leaves it to onnx."""

SHAPE_RULES: dict[str, ShapeRule] = {}


def shape_rule(*kinds: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def like_input(node: Node, shape: Sequence[Dim] | None) -> TensorType:
    """A tensor with the element type of the node's first input."""
    return tensor_type(node.inputs[0].type.elem_type, shape)


def as_size(dim: Dim | None) -> Dim:
    """An integer that a node has accepted as a size, so that it cannot be negative."""
    if dim is None or sizes.is_data(dim) or sizes.upper(dim) < 0:
        return FRESH
    return sizes.maximum(dim, 0)


def broadcast_shapes(shapes: Iterable[Shape | None]) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            short, long = (shape, result) if len(shape) < len(result) else (result, shape)
            lead = len(long) - len(short)
            if any(_clash(a, b) for a, b in zip(long[lead:], short, strict=True)):
                return None
            result = long[:lead] + tuple(map(sizes.broadcast, long[lead:], short))
    return result


def _clash(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b)
