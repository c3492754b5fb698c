"""Replacing every call of a local function by its body, for conversions that must see each node."""

from collections import Counter
from collections.abc import Iterator

from burnish.pipeline.graph import labels
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.numbering import adopt_order
from burnish.pipeline.graph.operator import standard_domain
from burnish.pipeline.io.read.functions import Function


def drop_dead_nodes(model: Model) -> None:
    while model.unreached:
        model.remove_if_unused(model.unreached.pop())


def inline_functions(model: Model) -> None:
    """For a model that no pass has touched. Only calls that pass a graph as an attribute stay."""
    if not any(model.functions):
        return
    nodes = list(_expand(model, list(model.nodes)))
    drop_dead_nodes(model)
    adopt_order(model, nodes)
    called = Counter(node.op.function_key for node in model.nodes)
    model.functions.keep_only(+model.functions.with_callees(called))


def _expand(model: Model, nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        function = model.functions.get(node.op.function_key)
        if function is None or node.subgraphs or not node.alive:
            yield node
        else:
            yield from _expand(model, _inline(model, function, node))


def _inline(model: Model, function: Function, call: Node) -> list[Node]:
    for entry in function.header.opset_import:
        if standard_domain(entry.domain) not in model.opsets:
            model.opsets[standard_domain(entry.domain)] = entry.version
            model.header.opset_import.append(entry)
    first = len(model.nodes)
    results = model.inline(function, call)
    body = model.nodes[first:]
    for node in body:
        # Names within a function are its own, and several calls would repeat them.
        node.label = _label_within(call, node)
        for value in node.outputs:
            value.name = None if value.name else ""
    for old, new in zip(call.outputs, results, strict=False):
        if new.name is None and old.name:
            new.name = old.name
        model.redirect(old, new)
    model.remove_if_unused(call)
    model.unreached += [new.producer for new in results if new.producer is not None and not new.uses]
    return body


def _label_within(call: Node, node: Node) -> bytes:
    """The name says which call a node came from. Without metadata of its own, it gets the call's."""
    if not call.label and not node.label:
        return b""
    has_metadata = len(node.label) > len(labels.encoded_name(node.label)) + 3
    label = labels.renamed(node.label if has_metadata else call.label, call.name or call.op.proto.op_type)
    return labels.derived(label, node.name.strip("/") or node.op.proto.op_type)
