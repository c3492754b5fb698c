"""Finding subgraphs that fail whenever they run.

Such a branch is harmless while its sizes are computed. Once they are constants, a runtime sees the
mistake as it loads the model, and refuses all of it.
"""

import math
from collections.abc import Hashable

import numpy as np

from burnish.pipeline.analysis.fallback import is_refused_by_onnx
from burnish.pipeline.analysis.runtime_folding import Runtime
from burnish.pipeline.graph import kinds, sizes
from burnish.pipeline.graph.nodes import Graph, Node, Value
from burnish.pipeline.graph.types import ABSENT, DTYPES, Array

_MAX_ELEMENTS = 2**24
_TAKE_ANY_SHAPE = kinds.UNARY | {"Cast", "Shape", "Size"}


class FailingGraphs:
    def __init__(self) -> None:
        self._runtime = Runtime()
        self._verdicts: dict[Hashable, bool] = {}

    def __contains__(self, graph: Graph) -> bool:
        return any(self._fails(node) for node in graph.members if node.alive)

    def _fails(self, node: Node) -> bool:
        if node.op.kind in _TAKE_ANY_SHAPE:
            return False
        if node.subgraphs:
            return node.op.kind == "If" and all(branch in self for branch in node.subgraphs)
        key = node.op, *[value.type for value in node.inputs]
        if (verdict := self._verdicts.get(key)) is None:
            # onnx is stricter than onnxruntime in places, so both must agree.
            verdict = self._verdicts[key] = is_refused_by_onnx(node) and self._fails_to_run(node)
        return verdict

    def _fails_to_run(self, node: Node) -> bool:
        samples = [_sample(value) for value in node.inputs if value.type is not ABSENT]
        arrays = [array for array in samples if array is not None]
        return len(arrays) == len(samples) and self._runtime.run(node, arrays) is None


def _sample(value: Value) -> Array | None:
    if value.shape is None or (dtype := DTYPES.get(value.type.elem_type)) is None:
        return None
    shape = [size if isinstance(size, int) else max(sizes.lower(size), 1) for size in value.shape]
    if math.prod(shape) > _MAX_ELEMENTS:
        return None
    return np.ones(shape, dtype) if value.array is None else value.array
