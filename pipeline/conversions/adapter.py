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
from burnish.pipeline.graph.types import elem_type_name

# From these opsets on, an operator only gained attributes and types. The converter cannot take the first
# group alone, and has no way back for the second.
_NEVER_ADAPTED = {"Constant": 1, "If": 1, "Loop": 1, "Scan": 9, "SequenceMap": 17}
_NOT_ADAPTED_BACK = {"BatchNormalization": 9, "Identity": 1, "Pow": 7, "Shape": 1, "Split": 13}
_OVER_ONE_AXIS_SINCE_13 = ("Hardmax", "LogSoftmax", "Softmax")
_NUMPY_BROADCASTING = 7
_SLICE_WITH_INPUTS = 10
_SHAPE_WITH_BOUNDS = 15
_BEYOND_ANY_RANK = 2**31 - 1
_ASSERTION = re.compile(r"^.*Assertion `.*?` failed:? ?", re.DOTALL)
_NO_ADAPTER = re.compile(r"No Adapter (To|From) Version|No Previous Version")

Operand = ValueInfoProto | TensorProto
"""What is known of one of a node's values: its type, or all of it."""


class NotConvertibleError(Exception):
    """The message ends a sentence about the node."""


@lru_cache(maxsize=4096)
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    is_defined = 0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)
    return onnx.defs.get_schema(op_type, opset) if is_defined else None


def carried_over(node: NodeProto, source: int, target: int) -> NodeProto | None:
    """The node for the other opset, or None if it needs `adapt`. Raises if there can be none."""
    if standard_domain(node.domain):
        return node
    old, new = _schema(node.op_type, source), _schema(node.op_type, target)
    if old is None:
        raise NotConvertibleError(f"opset {source} does not define it")
    if new is None:
        first = next(opset for opset in range(target, source + 1) if _schema(node.op_type, opset))
        raise NotConvertibleError(f"it first appears in opset {first}")
    if old.since_version == new.since_version:
        return node
    if _is_part_of_a_shape(node, target):
        return None
    alike_since = (_NEVER_ADAPTED if target > source else _NEVER_ADAPTED | _NOT_ADAPTED_BACK).get(
        node.op_type
    )
    if alike_since is None or min(source, target) < alike_since:
        if any(attribute.type == onnx.defs.OpSchema.AttrType.GRAPH for attribute in old.attributes.values()):
            raise NotConvertibleError("its subgraph has another meaning there")
        return None
    kept = NodeProto.FromString(node.SerializeToString())
    for attribute in [attribute for attribute in kept.attribute if attribute.name not in new.attributes]:
        default = old.attributes[attribute.name].default_value if attribute.name in old.attributes else None
        if (
            default is None
            or default.type != AttributeProto.INT
            or attribute.ref_attr_name
            or attribute.i != default.i
        ):
            raise NotConvertibleError(f"it has no attribute {attribute.name!r} there")
        kept.attribute.remove(attribute)
    return kept


def require_types(op_type: str, elem_types: Sequence[int], target: int) -> None:
    """An older operator may take fewer element types. Unknown ones are 0."""
    schema = _schema(op_type, target)
    for formal, elem_type in zip(schema.inputs if schema else (), elem_types, strict=False):
        if elem_type and f"tensor({elem_type_name(elem_type)})" not in formal.types:
            raise NotConvertibleError(f"it takes no {elem_type_name(elem_type)} there")


def adapt(
    node: NodeProto, inputs: Sequence[Operand], outputs: Sequence[ValueInfoProto], source: int, target: int
) -> GraphProto:
    """The nodes and constants that stand for one node in another opset. Do not change them."""
    if _is_part_of_a_shape(node, target):
        return _shape_and_slice(node, target)
    if node.op_type in _OVER_ONE_AXIS_SINCE_13 and target < 13 <= source:
        _require_last_axis(node, inputs[0])
    graph = helper.make_graph(
        _with_aligned_operand(node, inputs) if source < _NUMPY_BROADCASTING <= target else [node],
        "node",
        [operand for operand in inputs if isinstance(operand, ValueInfoProto)],
        outputs,
        [operand for operand in inputs if isinstance(operand, TensorProto)],
    )
    graph.node[-1].domain = ""
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", source)])
    return _convert(model.SerializeToString(), target)


def _is_part_of_a_shape(node: NodeProto, target: int) -> bool:
    """PyTorch's exporter reads every size this way, and the converter has no way back for it."""
    bounds = (each.name == "end" or each.i or each.ref_attr_name for each in node.attribute)
    return node.op_type == "Shape" and target < _SHAPE_WITH_BOUNDS and any(bounds)


def _shape_and_slice(node: NodeProto, target: int) -> GraphProto:
    given = {attribute.name: attribute.i for attribute in node.attribute}
    whole = f"{node.output[0]}_whole"
    starts, ends = [given.get("start", 0)], [given.get("end", _BEYOND_ANY_RANK)]
    graph = GraphProto(node=[helper.make_node("Shape", node.input, [whole])])
    if target < _SLICE_WITH_INPUTS:
        graph.node.append(helper.make_node("Slice", [whole], node.output, starts=starts, ends=ends))
    else:
        names = [f"{whole}_starts", f"{whole}_ends"]
        for name, bound in zip(names, (starts, ends), strict=True):
            graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], bound))
        graph.node.append(helper.make_node("Slice", [whole, *names], node.output))
    return graph


def _rank(operand: Operand) -> int:
    return len(operand.dims if isinstance(operand, TensorProto) else operand.type.tensor_type.shape.dim)


def _with_aligned_operand(node: NodeProto, inputs: Sequence[Operand]) -> list[NodeProto]:
    """Spell out a broadcast from a given axis, which the converter takes to be the first."""
    given = {attribute.name: attribute.i for attribute in node.attribute}
    if not given.get("broadcast") or "axis" not in given or len(inputs) != 2:
        return [node]
    rank, covered = _rank(inputs[0]), _rank(inputs[1])
    if rank == 0:
        raise NotConvertibleError("it broadcasts from an axis, and the rank of its input is unknown")
    axes = range(covered, rank - given["axis"] % rank)
    first, second = node.input
    aligned = f"{second}_aligned" if axes else second
    operation = helper.make_node(node.op_type, [first, aligned], node.output, broadcast=1)
    return [helper.make_node("Unsqueeze", [second], [aligned], axes=axes), operation] if axes else [operation]


def _require_last_axis(node: NodeProto, operand: Operand) -> None:
    """The converter keeps any axis, though it used to mean that axis and all after it."""
    if next((each.i for each in node.attribute if each.name == "axis"), -1) not in (-1, _rank(operand) - 1):
        raise NotConvertibleError("before opset 13 it can work along the last axis only")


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
        if _NO_ADAPTER.search(cause) or not cause.strip("."):
            raise NotConvertibleError("onnx's version converter has no rule for it") from error
        raise NotConvertibleError(f"onnx's version converter says: {cause}") from error
