"""A key-value cache as the past and the present of an Attention."""

from burnish.pipeline.graph.arguments import axis_of
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NoFusionError
from burnish.pipeline.rules.attention.scheduling import delay


def absorb_cache(attention: Node, build: Builder) -> None:
    query, *presents = attention.inputs[:3]
    joins = [value.producer for value in presents if value.producer is not None]
    # A past moves the diagonal of `is_causal`, and the windows of opset 25 with it.
    is_positional = attention.attribute("is_causal") or any(
        attention.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right")
    )
    if is_positional or len(attention.inputs) > 4 or any(value.uses for value in attention.outputs[1:3]):
        return
    if joins[0] is joins[1] or query.type.rank != 4:
        return
    if any(
        len(join.inputs) != 2 or axis_of(join, 4) != 2 or join.graph is not attention.graph for join in joins
    ):
        return
    (past_key, key), (past_value, value) = (join.inputs for join in joins)
    shapes = [each.shape or () for each in (past_key, key, past_value, value)]
    if any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
        raise NoFusionError("its cache is not known to have the batch and the heads of the new keys")
    if shapes[1][2] != shapes[3][2] or shapes[1][2] not in build.model.nonzero:
        raise NoFusionError("there may be no new keys, which onnxruntime refuses with a past")
    readers = [node for present in presents for node in present.readers() if node is not attention]
    if not delay(readers, attention):
        raise NoFusionError("another of its inputs depends on the extended cache")
    mask = attention.optional(3)
    given = {each.name: attention.attribute(each.name) for each in attention.op.proto.attribute}
    count = max(len(attention.outputs), 3)
    outputs = build.ops("Attention", count, query, key, value, mask, past_key, past_value, **given)
    for old, new in zip(attention.outputs[::3], outputs[::3], strict=True):
        build.replace(old, new)
    for old, new in zip(presents, outputs[1:3], strict=True):
        build.replace(old, new)
