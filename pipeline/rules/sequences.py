"""These passes replace tensor sequences with plain tensors."""

from burnish.pipeline.graph.arguments import axis_of
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NodeResult, Outcome, node_pass
from burnish.pipeline.rules.patterns import scalar, split, with_axes

_MAX_PARTS = 1024


@node_pass("SplitToSequence")
def split_without_sequence(node: Node, build: Builder) -> NodeResult:
    """Replaces a SplitToSequence that is read only at constant positions with a Split."""
    source, sequence = node.inputs[0], node.output
    axis = axis_of(node, source.type.rank)
    if axis is None or (lengths := _part_lengths(node, axis)) is None:
        return Outcome.SHAPES_UNKNOWN
    readers = [*sequence.readers()]
    places = [scalar(reader.inputs[1]) for reader in readers if reader.op.kind == "SequenceAt"]
    if len(places) < len(readers) or not all(place in range(-len(lengths), len(lengths)) for place in places):
        build.postponed.append(node)
        return None
    # PyTorch's unbind counts on onnxruntime, which heeds `keepdims` also where the length is a scalar.
    given = node.optional(1)
    drops_axis = not node.attribute("keepdims") and (given is None or given.type.rank == 0)
    if drops_axis and set(lengths) != {1}:
        return None
    parts = split(build, source, axis, lengths)
    for reader, place in zip(readers, places, strict=True):
        part = with_axes(build, "Squeeze", parts[place], [axis]) if drops_axis else parts[place]
        build.replace(reader.output, part)
    return None


def _part_lengths(node: Node, axis: int) -> list[int] | None:
    size, given = (node.inputs[0].shape or ())[axis], node.optional(1)
    if given is not None and given.type.rank == 1:
        return [*given.type.numbers] if given.type.numbers else None
    length = 1 if given is None else scalar(given)
    if not isinstance(size, int) or length is None or not 0 < size <= length * _MAX_PARTS:
        return None
    return [min(length, size - start) for start in range(0, size, length)]


@node_pass("ConcatFromSequence", "SequenceAt", "SequenceLength")
def read_through_sequence(node: Node, build: Builder) -> Value | None:
    """Reads the members of a SequenceConstruct directly, in place of the sequence."""
    made = node.inputs[0].produced_by("SequenceConstruct")
    if made is None:
        return None
    members = made.inputs
    if node.op.kind == "SequenceLength":
        return build.constant(len(members), "int64")
    if node.op.kind == "ConcatFromSequence":
        return (
            None if node.attribute("new_axis") else build.op("Concat", *members, axis=node.attribute("axis"))
        )
    place: int | None = scalar(node.inputs[1])
    return members[place] if place is not None and -len(members) <= place < len(members) else None
