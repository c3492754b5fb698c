"""Being replaced by `chunks`."""

from burnish.pipeline.io.wire.chunks import Chunk as Piece
from burnish.pipeline.io.wire.chunks import inline_tensor, nested, size_of, stream

__all__ = ["Piece", "inline_tensor", "nested", "size_of", "stream"]
