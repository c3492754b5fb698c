"""Encoded messages as lists of pieces, so that weights flow from file to file without being gathered."""

from collections.abc import Iterable, Iterator

from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.fields import prefix

Piece = bytes | memoryview | Tensor
"""A tensor stands for its payload."""

_WORTH_COPYING_BYTES = 512


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.nbytes if isinstance(piece, Tensor) else len(piece) for piece in pieces)


def nested(tag: int, pieces: list[Piece]) -> list[Piece]:
    """A field that holds these pieces."""
    if len(pieces) == 1 and type(whole := pieces[0]) is bytes:
        return [prefix(tag, len(whole)) + whole]
    return [prefix(tag, size_of(pieces)), *pieces]


def inline_tensor(tensor: Tensor, name: str) -> list[Piece]:
    """A TensorProto that holds its own bytes."""
    head = tensor.describe(name).SerializeToString()
    if not tensor.has_payload:
        return [head]
    head += prefix(tags.TENSOR_RAW_DATA, tensor.nbytes)
    return [head + tensor.data()] if tensor.nbytes <= _WORTH_COPYING_BYTES else [head, tensor]


def stream(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        yield piece.data() if isinstance(piece, Tensor) else piece
