"""Encoded messages as lists of pieces, so that weights flow from file to file without being gathered."""

from collections.abc import Iterable, Iterator

from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.io import tags
from burnish.pipeline.io.wire import varint

Piece = bytes | memoryview | Tensor
"""A tensor stands for its payload."""


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.nbytes if isinstance(piece, Tensor) else len(piece) for piece in pieces)


def nested(tag: int, pieces: list[Piece]) -> list[Piece]:
    """A field that holds these pieces."""
    return [varint(tag) + varint(size_of(pieces)), *pieces]


def inline_tensor(tensor: Tensor, name: str) -> list[Piece]:
    """A TensorProto that holds its own bytes."""
    head = tensor.describe(name).SerializeToString()
    return (
        [head + varint(tags.TENSOR_RAW_DATA) + varint(tensor.nbytes), tensor]
        if tensor.has_payload
        else [head]
    )


def stream(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        yield piece.data() if isinstance(piece, Tensor) else piece
