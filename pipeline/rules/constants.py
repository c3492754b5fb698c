"""Computing now what does not depend on the inputs."""

from burnish.pipeline.analysis.evaluator import largest_result
from burnish.pipeline.graph.kinds import QUANTIZATION
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import ABSENT
from burnish.pipeline.limits import MAX_COMPUTED_BYTES
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass

_LEFT_ALONE = QUANTIZATION | {"DynamicQuantizeLinear", "Identity"}


@node_pass()
def fold_constants(node: Node, build: Builder) -> list[Value] | None:
    """A node whose inputs are all constants becomes a constant, unless the model would grow.

    Quantization operators stay, as does a node that onnxruntime has no kernel for.
    """
    for value in node.inputs:
        if value.constant is None and value.type is not ABSENT:
            return None
    if not node.op.is_pure or node.op.kind in _LEFT_ALONE:
        return None
    given, arrays = [], []
    for value in node.inputs:
        if value.constant is not None:
            if value.constant.nbytes > MAX_COMPUTED_BYTES or (array := value.array) is None:
                return None
            given.append(value)
            arrays.append(array)
    if not given or (nbytes := largest_result(node)) is None:
        return None
    if not build.allowance.allows(nbytes, given):
        # Once a weight's other readers are gone, the result takes its place at no cost.
        if any(value.uses > 1 for value in given):
            build.postponed.append(node)
        return None
    results = build.evaluator.evaluate(node, arrays, nbytes)
    return None if results is None else [*map(build.constant, results)]
