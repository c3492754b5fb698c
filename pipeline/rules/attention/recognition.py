"""Finding scaled dot-product attention around a Softmax, whatever its spelling."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from burnish.pipeline.analysis.registry import broadcast_shapes
from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.arguments import axis_of, reduced_axes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import FLOAT, FLOAT16, Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NoFusionError
from burnish.pipeline.rules.attention.operands import Operand, scale_factor
from burnish.pipeline.rules.attention.shapes import Shapes
from burnish.pipeline.rules.patterns import scalar, uniform

_PRODUCTS = ("Einsum", "MatMul")
_MOVES = kinds.VIEWS | {"Expand", "Gather", "GatherElements", "Slice", "Tile", "Transpose"}
_MAX_STEPS = 16
HIDING = -1e4
"""The least drastic fill in use. Beside any visible key, a key with this score gets a weight of 0."""


class Term(NamedTuple):
    """A node that masks or shifts the scores, or scales them once they are shifted."""

    node: Node
    slot: int
    """Where it reads the scores."""
    frame: Shape
    """The shape that the scores have there."""


@dataclass
class Block:
    """`softmax(terms(softcap(scale * query @ key.T))) @ value`, with positions and features last."""

    shapes: Shapes
    softmax: Node
    query: Operand
    key: Operand
    value: Operand
    result: Node
    result_perm: tuple[int, ...]
    """Brings the result into the order of the output of `result`."""
    scale: float = 1.0
    softcap: float = 0.0
    query_factors: list[Term] = field(default_factory=list)
    """Scalings of whole rows of the scores, which can as well scale the queries."""
    terms: list[Term] = field(default_factory=list)
    frames: list[Shape] = field(default_factory=list)
    """The shapes that the scores and the weights pass through; the last is the one that meets the values."""
    zeroes_masked_rows: bool = False
    """Whether a row in which no key is visible gives zeros, and not NaN."""
    fills_infinity: bool = False
    """Whether the last term acts as if it filled in -inf, since its keys' weights are zeroed afterwards."""
    weights: Value | None = None
    """The attention weights, if other nodes read them too."""
    weight_readers: list[Node] = field(default_factory=list)


def recognize(softmax: Node, build: Builder) -> Block | None:
    """None if it does not look like attention at all. Raises NoFusionError if it nearly is."""
    scores, obstacle = _upstream(softmax, 0, _MAX_STEPS)
    weights = _downstream(softmax)
    if weights is None and not scores:
        return None
    if not scores:
        raise NoFusionError(obstacle)
    if weights is None:
        raise NoFusionError("its weights are not multiplied by values")
    rank = softmax.output.type.rank
    if rank is not None and axis_of(softmax, rank) != rank - 1:
        raise NoFusionError("it does not run over the last axis, which holds the keys")
    product, result, shapes = scores[0][0], weights[-1], Shapes(build)
    if product.output.type.elem_type not in (FLOAT, FLOAT16):
        raise NoFusionError("it does not compute in float32 or float16")
    query, key = _queries_and_keys(product, shapes)
    value, result_perm = _values(result, (weights[-2] if len(weights) > 1 else softmax).output, shapes)
    if query.is_quantized or key.is_quantized or value.is_quantized:
        raise NoFusionError("its products are quantized")
    block = Block(shapes, softmax, query, key, value, result, result_perm, query.scale * key.scale)
    leading = broadcast_shapes([query.shape[:-2], key.shape[:-2]])
    if not leading:
        raise NoFusionError("it has neither a batch nor heads")
    block.frames.append((*leading, query.shape[-2], key.shape[-2]))
    has_views = any(node.kind in kinds.VIEWS for node in (*(node for node, _ in scores), *weights))
    for node, slot in scores[1:-1]:
        _read_score_step(block, node, slot, has_views=has_views)
    _read_weight_steps(block, weights[:-1])
    return block


def _upstream(node: Node, slot: int, steps: int) -> tuple[list[tuple[Node, int]], str]:
    """The nodes from a product to this one, each with the input that holds the scores; or the obstacle."""
    value = node.inputs[slot]
    producer = value.producer
    if producer is None or producer.graph is not node.graph or not steps:
        return [], "its input is not a product of queries and keys"
    if value.uses > 1 + _subtracts_maximum(node):
        return [], f"the scores of {producer} are read by other nodes too"
    if producer.kind in _PRODUCTS and len(producer.inputs) == 2 and producer.inputs[1].constant is None:
        return [(producer, 0), (node, slot)], ""
    obstacle = f"{producer} stands between the product of queries and keys and the Softmax"
    for index, inner in enumerate(_score_slots(producer)):
        path, deeper = _upstream(producer, inner, steps - 1)
        if path:
            return [*path, (node, slot)], ""
        obstacle = obstacle if index else deeper
    return [], obstacle


def _score_slots(node: Node) -> list[int]:
    if node.kind in ("Add", "Max", "Mul") and len(node.inputs) == 2:
        slots = [0, 1]
    elif node.kind == "Where":
        slots = [1, 2]
    else:
        slots = [0] if node.kind in kinds.VIEWS or node.kind in ("Cast", "Div", "Sub", "Tanh") else []
    return [slot for slot in slots if node.inputs[slot].constant is None]


def _subtracts_maximum(node: Node) -> bool:
    """Whether this is `x - max(x)` along the last axis, which makes no difference to a Softmax."""
    largest = node.inputs[1].only_from("ReduceMax") if node.kind == "Sub" else None
    if largest is None or largest.inputs[0] is not node.inputs[0] or not largest.attribute("keepdims"):
        return False
    rank = node.inputs[0].type.rank
    return rank is not None and reduced_axes(largest, rank) == [rank - 1]


def _downstream(softmax: Node) -> list[Node] | None:
    """The nodes from the Softmax to the product with the values."""
    paths: list[tuple[Value, list[Node]]] = [(softmax.output, [])]
    while paths and len(paths[0][1]) < 4:
        value, path = paths.pop(0)
        for reader in value.readers():
            if reader.graph is not softmax.graph:
                continue
            if reader.kind in _PRODUCTS and len(reader.inputs) == 2:
                is_left = reader.inputs[0] is value
                if (is_left or reader.kind == "Einsum") and reader.inputs[is_left].constant is None:
                    return [*path, reader]
            elif reader.kind in kinds.VIEWS or reader.kind == "Cast" or _is_zeroing(reader, value):
                paths.append((reader.output, [*path, reader]))
    return None


def _is_zeroing(node: Node, value: Value) -> bool:
    return node.kind == "Where" and node.inputs[2] is value and scalar(node.inputs[1]) == 0


def _einsum_terms(node: Node) -> tuple[str, str, str]:
    operands, _, output = node.attribute("equation").replace(" ", "").partition("->")
    left, _, right = operands.partition(",")
    ranks = [value.type.rank for value in (*node.inputs, node.output)]
    if [len(set(t)) if t.isalpha() else -1 for t in (left, right, output)] != ranks or len(output) < 3:
        raise NoFusionError(f"{node} is no product of batches of matrices")
    return left, right, output


def _order(node: Node, term: str, wanted: str) -> list[int]:
    if sorted(term) != sorted(wanted):
        raise NoFusionError(f"{node} is no product of batches of matrices")
    return [term.index(letter) for letter in wanted]


def _queries_and_keys(product: Node, shapes: Shapes) -> tuple[Operand, Operand]:
    left, right = product.inputs
    if product.kind == "MatMul":
        rank = len(shapes.of(right))
        if min(rank, len(shapes.of(left))) < 2:
            raise NoFusionError(f"{product} multiplies a vector")
        return Operand(left, shapes), Operand(right, shapes, (*range(rank - 2), rank - 1, rank - 2))
    of_left, of_right, output = _einsum_terms(product)
    if output[-1] in of_left:
        left, right, of_left, of_right = right, left, of_right, of_left
    features = "".join(set(of_left) - set(output))[:1] or "?"
    return (
        Operand(left, shapes, _order(product, of_left, output[:-1] + features)),
        Operand(right, shapes, _order(product, of_right, output[:-2] + output[-1] + features)),
    )


def _values(result: Node, weights: Value, shapes: Shapes) -> tuple[Operand, tuple[int, ...]]:
    slot = int(result.inputs[0] is weights)
    values, rank = result.inputs[slot], len(shapes.of(result.output))
    if values is weights or len(shapes.of(values)) < 2:
        raise NoFusionError(f"{result} does not multiply the weights by values")
    if result.kind == "MatMul":
        return Operand(values, shapes), tuple(range(rank))
    *terms, output = _einsum_terms(result)
    of_weights = terms[1 - slot]
    features = "".join(set(output) - set(of_weights))[:1] or "?"
    perm = _order(result, terms[slot], of_weights[:-2] + of_weights[-1] + features)
    return Operand(values, shapes, perm), tuple(_order(result, of_weights[:-1] + features, output))


def _follow_view(block: Block, view: Node) -> None:
    frame = block.shapes.follow(view, block.frames[-1])
    if frame[-2:] != block.frames[-1][-2:]:
        raise NoFusionError(f"{view} may mix the axes of queries and keys with others")
    block.frames.append(frame)


def _read_score_step(block: Block, node: Node, slot: int, *, has_views: bool) -> None:
    frame, term = block.frames[-1], Term(node, slot, block.frames[-1])
    is_plain = not block.terms and not block.softcap
    if node.kind in kinds.VIEWS:
        _follow_view(block, node)
    elif (scaling := scale_factor(node)) is not None:
        block.scale *= scaling[1]
        block.softcap *= scaling[1]
        if block.terms:
            block.terms.append(term)
    elif node.kind == "Tanh" and is_plain:
        block.softcap = 1.0
    elif node.kind in ("Cast", "Sub") and (node.kind == "Cast" or _subtracts_maximum(node)):
        is_last = node.output is block.softmax.inputs[0] or node.output.readers()[0].kind == "Cast"
        if not is_last or node.output.type.elem_type not in (FLOAT, node.inputs[0].type.elem_type):
            raise NoFusionError(f"{node} is not a Cast to float32 right before the Softmax")
    else:
        other = node.inputs[0 if node.kind == "Where" else 1 - slot] if len(node.inputs) > 1 else None
        if other is None or not _is_term(block, node, slot, other):
            raise NoFusionError(
                f"{node} is no scale, softcap, mask or bias that the fused operator can apply"
            )
        sizes = block.shapes.of(other)
        if len(sizes) > len(frame) or any(
            a == 1 != b for a, b in zip(frame[::-1], sizes[::-1], strict=False)
        ):
            raise NoFusionError(f"{node} may broadcast the scores to a larger shape")
        (block.query_factors if node.kind in ("Div", "Mul") else block.terms).append(term)
        block.shapes.offer(other)
        # The product with the values holds the number of keys to theirs, and a view the number of queries.
        for axis in (-2, -1) if has_views and node.output.shape else (-1,) if node.output.shape else ():
            if (size := (node.output.shape or ())[axis]) not in sizes[axis:][:1]:
                block.shapes.equate(size, frame[axis])


def _is_term(block: Block, node: Node, slot: int, other: Value) -> bool:
    if node.kind in ("Div", "Mul"):
        is_first = not block.terms and not block.softcap and len(block.frames) == 1
        return is_first and block.shapes.of(other)[-1:] in ((), (1,))
    if node.kind == "Max":
        return (
            bool(block.terms)
            and other.array is not None
            and uniform(other) == np.finfo(other.array.dtype).min
        )
    return node.kind != "Where" or scalar(node.inputs[3 - slot]) is not None


def _read_weight_steps(block: Block, steps: list[Node]) -> None:
    value = block.softmax.output
    for node in (*steps, block.result):
        test = node.inputs[0].only_from("IsNaN") if node.kind == "Where" else None
        if others := [reader for reader in value.readers() if reader not in (node, test)]:
            if block.weights is not None:
                raise NoFusionError("its weights are read by other nodes in more than one form")
            block.weights, block.weight_readers = value, others
        if node.kind in kinds.VIEWS:
            _follow_view(block, node)
        elif node.kind == "Where":
            is_guard = test.inputs[0] is value if test else _repeats_mask(block, node)
            if not is_guard or block.weights is not None:
                raise NoFusionError(f"{node} changes the weights")
            block.zeroes_masked_rows = True
            block.fills_infinity = test is None
        elif node.output.type.elem_type != block.result.output.type.elem_type:
            raise NoFusionError(f"{node} rounds the weights")
        value = node.output


def _repeats_mask(block: Block, zeroing: Node) -> bool:
    """Whether weights are zeroed just where the scores were last masked, which matters for whole rows only."""
    if not block.terms or (last := block.terms[-1]).node.kind != "Where" or last.frame != block.frames[-1]:
        return False
    is_same = last.slot == 2 and last.node.inputs[0] is zeroing.inputs[0]
    # Another mask as low as the fill would share a row's weight with the keys that are then zeroed.
    is_only = all(
        term.node.kind == "Add" and not may_be_lowest(term.node.inputs[1 - term.slot])
        for term in block.terms[:-1]
    )
    return is_same and is_only and scalar(last.node.inputs[1]) <= HIDING


def may_be_lowest(value: Value, depth: int = 8) -> bool:
    """Whether a term may hold the lowest float, as masks do and learned biases do not."""
    if (array := value.array) is not None:
        return array.dtype.kind == "f" and bool((array == np.finfo(array.dtype).min).any())
    node = value.producer
    if node is None or not depth:
        return True
    if node.kind in (*_PRODUCTS, "Sigmoid", "Tanh"):
        return False
    if node.kind in _MOVES:
        return may_be_lowest(node.inputs[0], depth - 1)
    if node.kind in ("Add", "Div", "Where"):
        return any(may_be_lowest(operand, depth - 1) for operand in node.inputs[-2:])
    return True
