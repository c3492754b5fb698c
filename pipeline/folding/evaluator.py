"""Evaluating a node whose inputs are constants, within limits on size and time."""

import math

import numpy as np

from burnish.pipeline.folding.runtime import Runtime
from burnish.pipeline.folding.table import TABLE
from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.types import DTYPES, Array
from burnish.pipeline.limits import MAX_FOLD_STEPS, MAX_FOLDING_STEPS

_LINEAR_TIME = (
    frozenset(TABLE)
    | kinds.ELEMENTWISE
    | kinds.REDUCTIONS
    | {"CumSum", "GatherElements", "GatherND", "NonZero", "Pad", "ScatterElements", "ScatterND", "Softmax"}
    | {"Split", "Tile", "Trilu"}
)
_STEPS_PER_ELEMENT = 4


def largest_result(node: Node) -> int | None:
    """The most bytes that a node's outputs can take; None if that is not known before it runs."""
    total = 0
    for value in node.outputs:
        if (nbytes := value.type.nbytes) is None:
            nbytes = _bound_by_inputs(node) if value.type.elem_type in DTYPES else None
        if nbytes is None:
            return None
        total += nbytes
    return total


def _bound_by_inputs(node: Node) -> int | None:
    arrays = [array for value in node.inputs if (array := value.array) is not None]
    if node.kind in ("Compress", "NonZero", "Slice", "Unique"):
        return 8 * arrays[0].size * max(arrays[0].ndim, 1)
    if node.kind == "Range" and all(array.size == 1 for array in arrays):
        start, limit, delta = (array.item() for array in arrays)
        count = abs((limit - start) / delta) if delta else math.inf
        return arrays[0].itemsize * (int(count) + 2) if math.isfinite(count) else None
    if node.kind == "Resize" and len(arrays) > 1 and arrays[-1].dtype.kind == "f":
        growth = math.prod(arrays[-1].ravel().tolist())
        return int(arrays[0].nbytes * growth) + 8 if 0 <= growth < 2**32 else None
    return None


class Evaluator:
    """Folds the nodes of one model."""

    def __init__(self) -> None:
        self._runtime = Runtime()
        self._steps_left = MAX_FOLDING_STEPS

    def evaluate(self, node: Node, arrays: list[Array], result_bytes: int) -> list[Array] | None:
        steps = _steps(node, arrays, result_bytes)
        if steps > min(MAX_FOLD_STEPS, self._steps_left):
            return None
        self._steps_left -= steps
        output, entry = node.outputs[0].type, TABLE.get(node.op.kind)
        if entry is None or output.fixed_shape is None:
            return self._runtime.run(node, arrays)
        with np.errstate(all="ignore"):
            result = entry(node, output.fixed_shape, *arrays)
        if result is None:
            return None
        result = np.asarray(result)
        # A model that mixes types is invalid, and NumPy would hide that by promoting them.
        return (
            [result]
            if (result.dtype, result.shape) == (DTYPES[output.elem_type], output.fixed_shape)
            else None
        )


def _steps(node: Node, arrays: list[Array], result_bytes: int) -> int:
    largest = max([array.size for array in arrays], default=0)
    if node.op.kind in _LINEAR_TIME:
        return _STEPS_PER_ELEMENT * (largest + result_bytes)
    if node.op.kind in ("Gemm", "MatMul"):
        return (
            max(arrays[0].shape[-2:] if node.attribute("transA") else arrays[0].shape[-1:], default=1)
            * result_bytes
            // 4
        )
    if node.op.kind == "Einsum":
        return math.prod(array.size for array in arrays)
    return largest * max(result_bytes // 4, largest)
