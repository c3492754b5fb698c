"""Numbering the nodes of all graphs, which decides the order in which passes see them."""

from collections.abc import Iterable
from operator import attrgetter

from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node

_POSITION = attrgetter("position")


def adopt_order(model: Model, nodes: Iterable[Node]) -> None:
    """Number the live nodes of all graphs, given in a valid order with subgraphs before their owners.

    The writer still keeps the stored order.
    """
    model.nodes[:] = [node for node in nodes if node.alive]
    graph = model.graph
    graph.stored_positions = [*map(graph.stored_position, model.nodes), graph.stored_position(graph.sink)]
    for position, node in enumerate(model.nodes):
        node.position = position
        for subgraph in node.subgraphs:
            subgraph.sink.position = position
    graph.sink.position = len(model.nodes)


def number_from_outputs(model: Model) -> None:
    """Number the nodes depth first from the outputs, so that their stored order cannot affect a pass."""
    ordered: list[Node] = []
    # False while a node waits for its inputs, and True once it has its place.
    placed: dict[Node | None, bool] = {None: True}
    pending = [value.producer for value in reversed(model.graph.sink.inputs)]
    _place(pending, placed, ordered)
    if unreached := [node for node in reversed(model.nodes) if node.alive and node not in placed]:
        _place([*unreached], placed, ordered)
    adopt_order(model, ordered)
    for node in ordered:
        for value in node.outputs:
            if value.uses > 1:
                value.readers().sort(key=_POSITION)
    for value in (
        *model.constants.values,
        *(value for graph in model.graph.walk() for value in graph.inputs),
    ):
        if value.uses > 1:
            value.readers().sort(key=_POSITION)


def _place(pending: list[Node | None], placed: dict[Node | None, bool], ordered: list[Node]) -> None:
    while pending:
        node = pending[-1]
        state = placed.get(node)
        if node is None or state:
            pending.pop()
        elif state is None:
            placed[node] = False
            for subgraph in reversed(node.subgraphs):
                pending += [value.producer for value in reversed(subgraph.sink.inputs)]
            for value in reversed(node.inputs):
                if value.producer not in placed:
                    pending.append(value.producer)
        else:
            placed[node] = True
            ordered.append(node)
            pending.pop()
