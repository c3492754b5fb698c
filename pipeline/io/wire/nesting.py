"""Finding and replacing the tensors within an encoded message, wherever ONNX allows them."""

from collections.abc import Callable, Iterator
from typing import Literal

from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.chunks import Chunk, nested
from burnish.pipeline.io.wire.fields import Span, walk

Kind = Literal["model", "training", "function", "graph", "node", "attribute", "sparse", "tensor"]
TensorRewrite = Callable[[Span], list[Chunk] | None]
"""Gives the new encoding of a tensor, or None to leave it as it is."""

INNER_KINDS: dict[Kind, dict[int, Kind]] = {
    "model": {tags.MODEL_TRAINING: "training"},
    "training": {tags.TRAINING_INITIALIZATION: "graph", tags.TRAINING_ALGORITHM: "graph"},
    "function": {tags.FUNCTION_DEFAULT: "attribute"},
    "graph": {
        tags.GRAPH_NODE: "node",
        tags.GRAPH_INITIALIZER: "tensor",
        tags.GRAPH_SPARSE_INITIALIZER: "sparse",
    },
    "node": {tags.NODE_ATTRIBUTE: "attribute"},
    "attribute": {
        tags.ATTRIBUTE_TENSOR: "tensor",
        tags.ATTRIBUTE_TENSORS: "tensor",
        tags.ATTRIBUTE_SPARSE_TENSOR: "sparse",
        tags.ATTRIBUTE_SPARSE_TENSORS: "sparse",
        tags.ATTRIBUTE_GRAPH: "graph",
        tags.ATTRIBUTE_GRAPHS: "graph",
    },
    "sparse": {tags.SPARSE_VALUES: "tensor", tags.SPARSE_INDICES: "tensor"},
}
"""The fields that lead to tensors, but for a model's graph and functions and a function's nodes."""


def tensor_spans(data: memoryview, span: Span, kind: Kind) -> Iterator[Span]:
    if kind == "tensor":
        yield span
        return
    for tag, _, payload in walk(data, span):
        if inner := INNER_KINDS[kind].get(tag):
            yield from tensor_spans(data, payload, inner)


def with_tensors(data: memoryview, span: Span, kind: Kind, rewrite: TensorRewrite) -> list[Chunk]:
    """The message at `span`, with its tensors rewritten."""
    if kind == "tensor":
        return rewrite(span) or [data[slice(*span)]]
    chunks: list[Chunk] = []
    for tag, record, payload in walk(data, span):
        inner = INNER_KINDS[kind].get(tag)
        chunks += (
            nested(tag, with_tensors(data, payload, inner, rewrite)) if inner else [data[slice(*record)]]
        )
    return chunks
