"""These passes remove and merge changes of element type."""

import numpy as np

from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import BOOL, DTYPES, FLOAT, INT32, INT64
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NodeResult, Outcome, node_pass

_BFLOAT16 = 16


@node_pass("CastLike")
def resolve_cast_like(node: Node, build: Builder) -> NodeResult:
    """Replaces a CastLike with a Cast when the target type is known."""
    elem_type = node.inputs[1].type.elem_type
    if not elem_type:
        return Outcome.SHAPES_UNKNOWN
    given = {attribute.name: node.attribute(attribute.name) for attribute in node.op.proto.attribute}
    return build.op("Cast", node.inputs[0], to=elem_type, **given)


@node_pass("Cast")
def remove_casts(node: Node, build: Builder) -> Value | None:
    """Removes a Cast to the type that a value already has, and a lossless Cast before another Cast."""
    source, target = node.inputs[0], node.attribute("to")
    if source.type.elem_type == target and (target in DTYPES or target == _BFLOAT16):
        return source
    inner = source.produced_by("Cast")
    if inner is None or not _may_skip(inner.inputs[0].type.elem_type, source.type.elem_type, target):
        return None
    return build.like(node, inner.inputs[0])


def _may_skip(first: int, middle: int, last: int) -> bool:
    if first == last == _BFLOAT16:
        return middle == FLOAT
    if not DTYPES.keys() >= {first, middle, last} or not _is_lossless(first, middle):
        return False
    # Out of range, a float turns into an integer in other ways than an integer does.
    detours = DTYPES[middle].kind == "f" and DTYPES[first].kind != "f" and DTYPES[last].kind in "iu"
    return not detours or _is_lossless(first, last)


def _is_lossless(source: int, target: int) -> bool:
    narrow, wide = DTYPES[source], DTYPES[target]
    if source != BOOL and narrow.kind != "f" and wide.kind == "f":
        return wide.itemsize > narrow.itemsize
    return bool(np.can_cast(narrow, wide))


@node_pass("Gather", "GatherElements")
def take_narrow_indices(node: Node, build: Builder) -> Value | None:
    """Removes the Cast from int32 to int64 on the indices of a Gather, which accepts both types."""
    cast = node.inputs[1].produced_by("Cast")
    if cast is None or (cast.inputs[0].type.elem_type, cast.attribute("to")) != (INT32, INT64):
        return None
    return build.like(node, node.inputs[0], cast.inputs[0])
