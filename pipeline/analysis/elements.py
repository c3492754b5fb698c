"""Following the elements of small integer tensors, such as shapes, through the operators that use them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from burnish.pipeline.analysis.numpy_folding import MOVES, TABLE
from burnish.pipeline.graph import kinds, sizes
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import ABSENT, BOOL, INT32, Array, TensorType

Element = Dim | None
"""None where nothing is known."""
_MAX_INT32_COEFFICIENT = 2**20
"""A larger multiple of a size is more likely a hash, which is meant to wrap around, than another size."""


def _less(a: Dim, b: Dim) -> Element:
    return 1 if sizes.at_most(a + 1, b) else 0 if sizes.at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> Element:
    return 1 if a == b else 0 if _less(a, b) or _less(b, a) else None


def _not(a: Element) -> Element:
    return 1 - a if isinstance(a, int) else None


def _divide(a: Dim, b: Dim) -> Element:
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return sizes.quotient(a, b)


_ON_SIZES: dict[str, Callable[..., Element]] = {
    "Abs": lambda a: a if sizes.lower(a) >= 0 else -a if sizes.upper(a) <= 0 else None,
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a * b,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _not(_less(a, b)),
    "Less": _less,
    "LessOrEqual": lambda a, b: _not(_less(b, a)),
    "Max": lambda *operands: functools.reduce(sizes.maximum, operands),
    "Min": lambda *operands: functools.reduce(sizes.minimum, operands),
    "Mod": sizes.remainder,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Not": _not,
    "Or": sizes.maximum,
    "Sub": lambda a, b: a - b,
}


def follow_elements(node: Node, output: TensorType) -> Sequence[Element] | None:
    """The elements of a node's only output, which is a shape tensor of this type."""
    kind, operands = node.kind, [value.type for value in node.inputs if value.type is not ABSENT]
    if kind in kinds.VIEWS or kind == "Identity":
        return operands[0].elements
    if not operands or any(operand.elements is None for operand in operands):
        return None
    if kind == "Concat" and output.rank == 1:
        return [element for operand in operands for element in operand.elements or ()]
    if kind in MOVES:
        return _moved(node, output)
    if kind == "ReduceProd" and output.fixed_shape in ((), (1,)):
        return [
            _compute(lambda *factors: sizes.product(factors), operands[0].elements or (), output.elem_type)
        ]
    if kind not in _ON_SIZES and kind not in ("Cast", "Where"):
        return None
    rows = zip(*(_broadcast(operand, output) for operand in operands), strict=True)
    if kind == "Where":
        return [(yes if choice else no) if isinstance(choice, int) else None for choice, yes, no in rows]
    if kind == "Cast":
        return [_cast(element, operands[0].elem_type, output.elem_type) for (element,) in rows]
    return (
        None if node.attribute("fmod") else [_compute(_ON_SIZES[kind], row, output.elem_type) for row in rows]
    )


def _as_array(operand: TensorType) -> Array:
    return np.array(operand.elements, object).reshape(operand.fixed_shape or ())


def _broadcast(operand: TensorType, output: TensorType) -> Sequence[Dim]:
    if operand.shape == output.shape and operand.elements is not None:
        return operand.elements
    return [*np.broadcast_to(_as_array(operand), output.fixed_shape or ()).flat]


def _moved(node: Node, output: TensorType) -> list[Element] | None:
    data_count = len(node.inputs) if node.kind == "Concat" else 1
    if any(value.type.numbers is None for value in node.inputs[data_count:] if value.type is not ABSENT):
        return None
    arrays = [_as_array(value.type) for value in node.inputs[:data_count]]
    arrays += [_as_array(value.type).astype(np.int64) for value in node.inputs[1:2] if node.kind == "Gather"]
    result = TABLE[node.kind](node, output.fixed_shape or (), *arrays)
    return None if result is None else [*np.asarray(result, object).flat]


def _fits(element: Dim, elem_type: int) -> bool:
    """Whether the exact integer is also what the machine's arithmetic gives."""
    if isinstance(element, int):
        limit = 2**31 if elem_type == INT32 else 2**63
        return -limit <= element < limit
    limit = _MAX_INT32_COEFFICIENT if elem_type == INT32 else sizes.MAX_SIZE
    return max(map(abs, element.terms.values())) < limit and not sizes.is_data(element)


def _compute(function: Callable[..., Element], operands: Sequence[Dim], elem_type: int) -> Element:
    if any(map(sizes.is_data, operands)):
        return None
    result = function(*operands)
    return result if result is not None and _fits(result, elem_type) else None


def _cast(element: Dim, source: int, target: int) -> Element:
    if source == target or (source == INT32 and target != BOOL):
        return element
    if target == BOOL:
        return None if sizes.is_data(element) else _not(_equal(element, 0))
    return element if _fits(element, target) else None
