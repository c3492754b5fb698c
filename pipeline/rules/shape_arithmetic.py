"""These passes simplify the small integer tensors with which a graph computes shapes."""

import itertools

import numpy as np

from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import DTYPES, INT64, Shape, TensorType, tensor_type
from burnish.pipeline.passes.builder import Builder, Operand
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import MAX_SIBLINGS, is_before, is_movable

_MOVES = (*kinds.VIEWS, "Concat", "Expand", "Gather", "Shape", "Slice")
_COMPUTES = (*kinds.BROADCASTING, "Abs", "Cast", "Neg", "Not", "ReduceProd", "Size", "Transpose")
_SHAPE_STEPS = frozenset({*_MOVES, *_COMPUTES}) - {"Expand", "Reshape"}
_MAX_SOURCES = 4


@node_pass(*_MOVES, *_COMPUTES)
def simplify_shape_arithmetic(node: Node, build: Builder) -> Value | None:
    """Shape folding: replaces known sizes with constants, and computes each dynamic size only once.

    A dynamic size is read from the Shape of the earliest tensor that has it, if possible a graph input.
    """
    output = node.outputs[0]
    known = output.type
    if known.elements is None or known.fixed_shape is None:
        return None
    if known.numbers is not None:
        return build.constant(np.array(known.numbers).reshape(known.fixed_shape), DTYPES[known.elem_type])
    if (equal := _existing(known, node, build)) is not None:
        return equal
    if known.elem_type == INT64:
        source = _source_of(known.elements, node, build)
        if source is not None and not _reads_directly(node, source, build):
            return _read_sizes(source, known.elements, known.fixed_shape, build)
        is_list = len(known.fixed_shape) == 1 and len(known.elements) > 1
        if (
            source is None
            and is_list
            and node.op.kind != "Concat"
            and (parts := _existing_parts(known.elements, node, build))
        ):
            return build.op("Concat", *parts, axis=0)
    if node.op.kind == "Shape":
        _offer_as_source(node, build)
    build.this_round[node.graph, known] = output
    # A rewrite anywhere before this node may open a shorter way.
    build.postponed.append(node)
    return None


def _existing(known: TensorType, node: Node, build: Builder) -> Value | None:
    """Types are interned with their elements, so a value of the same type is the same value."""
    for value in node.inputs:
        if value.type is known:
            return value
    equal: Value | None = build.this_round.get((node.graph, known))
    return equal if equal is not None and equal.type is known and is_before(equal, node) else None


def _existing_parts(wanted: Shape, node: Node, build: Builder) -> list[Operand] | None:
    """Constants and values that exist already, and that make up these sizes when joined."""
    parts: list[Operand] = []
    for is_fixed, group in itertools.groupby(wanted, lambda size: isinstance(size, int)):
        if is_fixed:
            parts.append([size for size in group if isinstance(size, int)])
            continue
        for size in group:
            if (value := _existing(tensor_type(INT64, [1], [size]), node, build)) is None:
                return None
            parts.append(value)
    return parts


def _offer_as_source(node: Node, build: Builder) -> None:
    tensor = node.inputs[0]
    for size in tensor.shape or ():
        if not isinstance(size, int):
            sources = build.this_round.setdefault((node.graph, size), [])
            sources[:] = [source for source in sources if source.uses]
            if len(sources) < _MAX_SOURCES and tensor not in sources:
                sources.append(tensor)


def _source_of(wanted: Shape, node: Node, build: Builder) -> Value | None:
    """The earliest tensor whose shape has all these sizes. One order for all sizes rules out a cycle."""
    dynamic = next(size for size in wanted if not isinstance(size, int))
    for tensor in _inputs_with(dynamic, build):
        if tensor.uses and _has_sizes(tensor, wanted):
            return tensor
    earlier = build.this_round.get((node.graph, dynamic), ())
    candidates = node.inputs[:1] if node.op.kind == "Shape" else []
    candidates += [tensor for tensor in earlier if is_before(tensor, node) and _has_sizes(tensor, wanted)]
    return min(candidates, key=_age, default=None)


def _has_sizes(tensor: Value, wanted: Shape) -> bool:
    return set(tensor.shape or ()).issuperset(wanted)


def _age(tensor: Value) -> int:
    return tensor.producer.position if tensor.producer else -1


def _inputs_with(size: object, build: Builder) -> list[Value]:
    graph = build.model.graph
    if (by_size := graph.known.get(_inputs_with)) is None:
        by_size = graph.known[_inputs_with] = {}
        for value in filter(is_movable, graph.inputs):
            for each in value.shape or ():
                by_size.setdefault(each, []).append(value)
    inputs: list[Value] = by_size.get(size, [])
    return inputs[:_MAX_SOURCES]


def _reads_directly(node: Node, source: Value, build: Builder) -> bool:
    if node.op.kind in ("Shape", "Size"):
        return node.inputs[0] is source or _would_grow(node, source, build)
    measure = node.inputs[0].produced_by("Shape")
    if (
        measure is None
        or node.op.kind == "Concat"
        or any(value.constant is None for value in node.inputs[1:])
    ):
        return False
    known = node.output.type
    if _span(source, known.elements or (), known.fixed_shape or (), build) is not None:
        return False
    # The Shapes of two tensors of one shape are merged, so either will do.
    return measure.inputs[0].shape == source.shape or _is_needed_whole(measure)


def _is_needed_whole(measure: Node) -> bool:
    """Whether a Shape stays in any case, so that reading another tensor's would add a node."""
    return any(reader.op.kind not in _SHAPE_STEPS for reader in measure.output.readers()[:MAX_SIBLINGS])


def _would_grow(measure: Node, source: Value, build: Builder) -> bool:
    """Whether one Shape would become a Shape and a Gather, although its tensor is computed anyway."""
    known, tensor = measure.output.type, measure.inputs[0]
    if _span(source, known.elements or (), known.fixed_shape or (), build) is not None:
        return False
    return any(reader.op.kind not in ("Shape", "Size") for reader in tensor.readers()[:MAX_SIBLINGS])


def _span(source: Value, wanted: Shape, shape: tuple[int, ...], build: Builder) -> dict[str, int] | None:
    """The attributes with which a Shape alone yields these sizes."""
    available = source.shape or ()
    if len(shape) != 1:
        return None
    if wanted == available:
        return {}
    starts = range(len(available)) if build.opset >= 15 else ()
    start = next((start for start in starts if available[start : start + len(wanted)] == wanted), None)
    return None if start is None else {"start": start, "end": start + len(wanted)}


def _read_sizes(source: Value, wanted: Shape, shape: tuple[int, ...], build: Builder) -> Value:
    if (span := _span(source, wanted, shape, build)) is not None:
        return build.op("Shape", source, **span)
    axes = np.array([(source.shape or ()).index(size) for size in wanted], np.int64)
    return build.op("Gather", build.op("Shape", source), axes.reshape(shape))


@node_pass("Concat", fusion=True)
def gather_sizes_together(node: Node, build: Builder) -> Value | None:
    """Reads neighbouring sizes of a computed shape with one node, if they come from the same tensor."""
    if node.output.type.elem_type != INT64 or node.output.type.elements is None:
        return None
    if node.output.type.rank != 1:
        return None
    for start, (first, second) in enumerate(itertools.pairwise(node.inputs)):
        if first.constant is not None or second.constant is not None or min(first.uses, second.uses) > 1:
            continue
        wanted = (*(first.type.elements or ()), *(second.type.elements or ()))
        is_dynamic = any(not isinstance(size, int) for size in wanted)
        if is_dynamic and (source := _source_of(wanted, node, build)) is not None:
            both = _read_sizes(source, wanted, (len(wanted),), build)
            return build.like(node, *node.inputs[:start], both, *node.inputs[start + 2 :])
    return None
