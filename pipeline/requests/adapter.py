"""onnx's version converter, given one node at a time.

Given a whole model it would copy the weights, drop the functions, miss the constants that a subgraph reads
from outside, and often not say which node it failed on.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, version_converter

from burnish.pipeline.graph.operator import standard_domain

# These only ever gained attributes and types, and the converter refuses some or cannot take them alone.
_SAME_MEANING_SINCE = {"Constant": 1, "If": 1, "Loop": 1, "Scan": 9, "SequenceMap": 17, "Shape": 1}
_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_ASSERTION = re.compile(r"^.*Assertion `.*?` failed:? ?", re.DOTALL)
_NO_ADAPTER = re.compile(r"No Adapter (To|From) Version|No Previous Version")

Operand = ValueInfoProto | TensorProto
"""What is known of one of a node's values: its type, or all of it."""


class NotConvertibleError(Exception):
    """The message ends a sentence about the node."""


@lru_cache(maxsize=4096)
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def stays_as_it_is(node: NodeProto, source: int, target: int) -> bool:
    """Whether a node means the same in both opsets. Raises if its type alone shows that it cannot."""
    if standard_domain(node.domain):
        return True
    old, new = _schema(node.op_type, source), _schema(node.op_type, target)
    if old is None:
        raise NotConvertibleError(f"opset {source} does not define it")
    if new is None:
        first = next(opset for opset in range(target, source + 1) if _schema(node.op_type, opset))
        raise NotConvertibleError(f"it first appears in opset {first}")
    if old.since_version == new.since_version:
        return True
    if min(source, target) < _SAME_MEANING_SINCE.get(node.op_type, source + target):
        if any(attribute.type in _GRAPH_TYPES for attribute in old.attributes.values()):
            raise NotConvertibleError("its subgraph has another meaning there")
        return False
    for attribute in node.attribute:
        if attribute.name not in new.attributes:
            raise NotConvertibleError(f"it has no attribute {attribute.name!r} there")
    return True


def adapt(
    node: NodeProto, inputs: Sequence[Operand], outputs: Sequence[ValueInfoProto], source: int, target: int
) -> GraphProto:
    """The nodes and constants that stand for one node in another opset. Do not change them."""
    graph = helper.make_graph(
        [node],
        "node",
        [operand for operand in inputs if isinstance(operand, ValueInfoProto)],
        outputs,
        [operand for operand in inputs if isinstance(operand, TensorProto)],
    )
    graph.node[0].domain = ""
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", source)])
    return _convert(model.SerializeToString(), target)


@lru_cache(maxsize=1024)
def _convert(model: bytes, target: int) -> GraphProto:
    try:
        return version_converter.convert_version(onnx.ModelProto.FromString(model), target).graph
    except (
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
        IndexError,
    ) as error:
        cause = " ".join(_ASSERTION.sub("", str(error)).split())
        if _NO_ADAPTER.search(cause):
            raise NotConvertibleError("onnx's version converter has no rule for it") from error
        raise NotConvertibleError(f"onnx's version converter says: {cause}") from error
