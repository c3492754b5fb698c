"""Which float32 constants fit in float16, and what becomes of those that do not."""

import numpy as np

from burnish.pipeline.graph.kinds import PREDICATES, VIEWS
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.types import Array

LARGEST = float(np.finfo(np.float16).max)
MASKED = -49152.0
"""What a mask's "minus infinity" becomes. Adding a score to float16's own minimum would overflow."""
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_MASK_FROM = -1e4
_CHUNK = 2**20

MOVERS = VIEWS | {
    *("Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
    *("ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose", "Trilu"),
    "Where",
}
"""They move elements about and compute none."""
_CARRY_MASKS = MOVERS | PREDICATES | {"Add", "Cast", "Max", "Min", "Mul"}


def finite_range(array: Array) -> tuple[float, float]:
    """The least and the greatest of zero and the finite elements."""
    flat, low, high = array.reshape(-1), 0.0, 0.0
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        least, greatest = chunk.min(), chunk.max()
        if not (np.isfinite(least) and np.isfinite(greatest)):
            finite = chunk[np.isfinite(chunk)]
            least, greatest = finite.min(initial=0), finite.max(initial=0)
        low, high = min(low, float(least)), max(high, float(greatest))
    return low, high


def to_half(array: Array, floor: float = -LARGEST) -> Array:
    """Finite elements stay finite: those below float16's range become `floor`."""
    flat, half = array.reshape(-1), np.empty(array.size, np.float16)
    for start in range(0, flat.size, _CHUNK):
        half[start : start + _CHUNK] = clamped(flat[start : start + _CHUNK], floor)
    return half.reshape(array.shape)


def clamped(array: Array, floor: float) -> Array:
    if not array.size or (array.min() >= -LARGEST and array.max() <= LARGEST):
        return array
    inside = np.where(array < -LARGEST, floor, np.minimum(array, LARGEST))
    return np.where(np.isfinite(array), inside, array).astype(array.dtype)


def is_tiny(low: float, high: float) -> bool:
    """Whether even the largest element would lose digits, as an epsilon does."""
    return 0 < max(-low, high) < _SMALLEST_NORMAL


def is_like_a_mask(low: float, high: float) -> bool:
    return low <= _MASK_FROM and high <= LARGEST


def mask_path(first_readers: list[Node]) -> set[Node]:
    """The nodes between a very negative constant and Softmax; none if it also ends up anywhere else."""
    path: set[Node] = set()
    pending, ends_in_softmax = list(first_readers), False
    while pending:
        node = pending.pop()
        if node in path or node.kind in ("Shape", "Size"):
            continue
        if node.kind == "Softmax":
            ends_in_softmax = True
        elif node.kind not in _CARRY_MASKS:
            return set()
        elif node.kind not in PREDICATES:
            pending += (reader for value in node.outputs for reader in value.readers())
        path.add(node)
    return path if ends_in_softmax else set()
