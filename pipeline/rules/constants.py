"""Constant folding evaluates nodes whose inputs are all constants."""

from burnish.pipeline.analysis.evaluator import largest_result
from burnish.pipeline.analysis.quantized import QUANTIZATION, is_quantized_weight
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.graph.types import ABSENT, DTYPES, Array
from burnish.pipeline.limits import MAX_COMPUTED_BYTES
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.passes.growth import NEGLIGIBLE_BYTES, TABLE_SUFFIX
from burnish.pipeline.passes.lineage import folded_name
from burnish.pipeline.rules.patterns import MAX_SIBLINGS
from burnish.pipeline.rules.tied_weights import is_tied

_LEFT_ALONE = QUANTIZATION | {"DynamicQuantizeLinear", "Identity"}


@node_pass()
def fold_constants(node: Node, build: Builder) -> list[Value] | None:
    """Constant folding: replaces a node whose inputs are all constants with its result.

    A node is kept if its result would make the model too much larger, if it quantizes or dequantizes,
    or if onnxruntime has no kernel for it.
    """
    for value in node.inputs:
        if value.constant is None and value.type is not ABSENT:
            return None
    given = [value for value in node.inputs if value.constant is not None]
    if (nbytes := _result_bytes(node, given)) is None:
        return None
    is_affordable = nbytes <= NEGLIGIBLE_BYTES or (build.budget.allows(nbytes, given) and not is_tied(node))
    if not is_affordable and not _is_taken_apart(given[0], build):
        # Later a weight may have no other readers, or other rewrites may have made room.
        build.postponed.append(node)
        return None
    arrays = [array for value in given if (array := value.array) is not None]
    if (results := build.evaluator.evaluate(node, arrays, nbytes)) is None:
        return None
    build.budget.spend(nbytes, given)
    return [_constant(array, old, given[0], build) for array, old in zip(results, node.outputs, strict=True)]


def _result_bytes(node: Node, given: list[Value]) -> int | None:
    """The size of a node's outputs, if it can be folded."""
    if not node.op.is_pure or node.op.kind in _LEFT_ALONE:
        return None
    for value in given:
        tensor = value.constant
        if tensor is None or tensor.nbytes > MAX_COMPUTED_BYTES or tensor.elem_type not in DTYPES:
            return None
    return largest_result(node) if given else None


def _is_taken_apart(weight: Value, build: Builder) -> bool:
    """Whether all readers of a weight fold into no more than its size, as the Slices of a table do."""
    if weight.constant is None or not 1 < weight.uses <= MAX_SIBLINGS:
        return False
    total = 0
    for reader in weight.readers():
        given = [value for value in reader.inputs if value.type is not ABSENT]
        if reader.op.kind not in ("Gather", "Slice") or any(value.constant is None for value in given):
            return False
        build.inference.infer(reader)
        if (nbytes := _result_bytes(reader, given)) is None:
            return False
        total += nbytes
    return total <= weight.constant.nbytes


def _constant(array: Array, old: Value, source: Value, build: Builder) -> Value:
    if array.ndim > 1 and is_quantized_weight(old):
        result = build.model.constants.add(Value(None), Tensor.of(array))
    else:
        result = build.constant(array)
    is_weight = source.constant is not None and source.constant.nbytes > NEGLIGIBLE_BYTES
    if is_weight and result.name is None:
        result.name = folded_name(source)
    elif array.nbytes > NEGLIGIBLE_BYTES and result.name is None:
        result.name = f"{old.name or 'table'}{TABLE_SUFFIX}"
    return result
