"""Making room for a fused node that yields a value later than the node that it replaces did."""

from collections.abc import Iterable

from burnish.pipeline.graph.nodes import Node


def delay(readers: Iterable[Node], anchor: Node) -> bool:
    """Move these nodes, and all that depends on them, to `anchor`. Fails if `anchor` itself needs them."""
    early: set[Node] = set()
    pending = list(readers)
    while pending:
        node = pending.pop()
        if node in early or node.position > anchor.position or node is anchor.graph.sink:
            continue
        if node is anchor or node.graph is not anchor.graph or node.subgraphs:
            return False
        early.add(node)
        pending += (reader for value in node.outputs for reader in value.readers())
    for node in early:
        node.position = anchor.position
    return True
