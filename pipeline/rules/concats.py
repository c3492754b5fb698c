"""These passes remove and merge Concat and Split nodes."""

from burnish.pipeline.graph.arguments import axis_of
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import MAX_SIBLINGS


def _same_axis(a: Node, b: Node, rank: int | None) -> bool:
    return a.attribute("axis") == b.attribute("axis") or (
        rank is not None and axis_of(a, rank) == axis_of(b, rank)
    )


@node_pass("Concat")
def simplify_concat(node: Node, build: Builder) -> Value | None:
    """Removes the empty inputs of a Concat, a Concat of one input, and a Concat that undoes a Split."""
    rank = node.outputs[0].type.rank
    axis, parts, index = axis_of(node, rank), [], 0
    while index < len(node.inputs):
        value = node.inputs[index]
        cut = value.produced_by("Split")
        if (
            cut
            and value is cut.outputs[0]
            and _same_axis(cut, node, rank)
            and node.inputs[index : index + len(cut.outputs)] == cut.outputs
        ):
            value = cut.inputs[0]
            index += len(cut.outputs) - 1
        if axis is None or value.shape is None or value.shape[axis] != 0:
            parts.append(value)
        index += 1
    if len(parts) == 1:
        return parts[0]
    return build.like(node, *parts) if parts and parts != node.inputs else None


@node_pass("Concat", fusion=True)
def merge_concats(node: Node, build: Builder) -> Value | None:
    """Merges nested Concats along the same axis into one."""
    output = node.outputs[0]
    rank = output.type.rank
    # Leaving it to the last Concat of a chain copies each input once.
    if output.uses == 1 and _is_nested(node, output.readers()[0], rank):
        return None
    parts, pending = [], node.inputs[::-1]
    while pending:
        inner = pending[-1].only_from("Concat")
        if inner is not None and _is_nested(inner, node, rank):
            pending[-1:] = inner.inputs[::-1]
        else:
            parts.append(pending.pop())
    return None if parts == node.inputs else build.like(node, *parts)


def _is_nested(inner: Node, outer: Node, rank: int | None) -> bool:
    return outer.op.kind == "Concat" and inner.graph is outer.graph and _same_axis(inner, outer, rank)


@node_pass("Split")
def remove_trivial_splits(node: Node, build: Builder) -> list[Value] | None:
    """Removes a Split into one part, and a Split that undoes a Concat."""
    source = node.inputs[0]
    if len(node.outputs) == 1:
        return [source]
    join = source.produced_by("Concat")
    if join is None or len(join.inputs) != len(node.outputs) or len(join.inputs) > MAX_SIBLINGS:
        return None
    pairs = zip(join.inputs, node.outputs, strict=True)
    is_undone = all(part.shape is not None and part.shape == output.shape for part, output in pairs)
    return [*join.inputs] if is_undone and _same_axis(join, node, source.type.rank) else None
