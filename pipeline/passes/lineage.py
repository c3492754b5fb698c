"""New nodes and weights take their names and metadata from what they replace."""

from burnish.pipeline.graph import labels
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import SHAPE_ELEM_TYPES

_SUFFIX = "_folded"
_PRODUCTS = ("Gemm", "MatMul")


def inherit(newcomers: list[Node], replaced: Node) -> None:
    """Label new nodes after the removed ones of their own kind, or else after the one that they replace."""
    removed = _removed_with(replaced)
    weights = [value for node in removed for value in node.inputs if value.constant is not None]
    for node in reversed(newcomers):
        kind = node.op.kind
        origin = next((old for old in removed if old.op.kind == kind), None)
        if origin is not None:
            removed.remove(origin)
            succeed(node, origin)
            continue
        origin = next((old for old in removed if old.op.kind in _PRODUCTS and kind in _PRODUCTS), replaced)
        derive(node, origin)
        for value in filter(_is_new_weight, node.inputs):
            size = value.constant and value.constant.size
            alike = (old for old in weights if old.constant and old.constant.size == size != 1)
            value.name = folded_name(next(alike, None))


def derive(node: Node, origin: Node) -> None:
    if origin.label:
        node.label = labels.derived(origin.label, node.op.proto.op_type)


def succeed(node: Node, origin: Node) -> None:
    """Give a node the label of one of its own kind. If both remain, the writer numbers the name."""
    node.label = origin.label
    for slot, value in enumerate(node.inputs):
        if _is_new_weight(value):
            old = origin.inputs[slot] if slot < len(origin.inputs) else None
            # A bias that was missing, or computed by the graph, has no name that says whose it is.
            if slot == 2 and node.inputs[1].constant and not _has_stored_name(old):
                value.name = (name := folded_name(node.inputs[1])) and f"{name}_bias"
            elif old is not None and old.constant is not None:
                value.name = folded_name(old)


def _has_stored_name(weight: Value | None) -> bool:
    if weight is None or weight.constant is None:
        return False
    return weight.constant.header is not None or _SUFFIX in (weight.name or "")


def folded_name(weight: Value | None) -> str | None:
    """The name of a weight that was computed from this one."""
    if weight is None or not weight.name:
        return None
    return weight.name if _SUFFIX in weight.name else weight.name + _SUFFIX


def _is_new_weight(value: Value) -> bool:
    return value.name is None and value.constant is not None and value.type.elem_type not in SHAPE_ELEM_TYPES


def _removed_with(replaced: Node) -> list[Node]:
    """A node and all that went because only it needed them, nearest first."""
    removed = [] if replaced.alive else [replaced]
    seen = set(removed)
    for node in removed:
        for value in node.inputs:
            if (producer := value.producer) is not None and not producer.alive and producer not in seen:
                seen.add(producer)
                removed.append(producer)
    return removed
