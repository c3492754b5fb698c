"""Walks a model through its subgraphs and local functions."""

from collections.abc import Iterable, Iterator

import onnx


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from _nested_nodes(model.graph.node)
    for function in model.functions:
        yield from _nested_nodes(function.node)


def _nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _nested_nodes(attribute.g.node)
