"""onnx's own inference, one node at a time, for the operators that have no rule here."""

from collections.abc import Callable

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper

from burnish.pipeline.analysis.registry import FRESH
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.operator import standard_domain
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import ABSENT, UNKNOWN, TensorType, tensor_type

_SAMPLE_SIZE = 5040
"""It has many divisors, as operators that split an axis want."""


def standalone_node(node: Node) -> NodeProto:
    """The node's operator, reading `x0`, `x1` and so on, and writing `y0`, `y1` and so on."""
    proto = NodeProto.FromString(node.op.encoded)
    proto.domain = standard_domain(proto.domain)
    proto.input.extend("" if value.type is ABSENT else f"x{slot}" for slot, value in enumerate(node.inputs))
    proto.output.extend("" if value.name == "" else f"y{slot}" for slot, value in enumerate(node.outputs))
    return proto


def infer_with_onnx(node: Node) -> list[TensorType]:
    symbols: dict[Dim, str] = {}
    inferred = _infer(node, lambda size: symbols.setdefault(size, f"d{len(symbols)}"))
    if not inferred:
        return []
    answers = [_from_onnx(each, {name: size for size, name in symbols.items()}) for each in inferred]
    if not symbols:
        return answers
    # Some of onnx's rules read a dynamic size as 0. A size that is really fixed is the same for a sample.
    samples = [_from_onnx(each, {}) for each in _infer(node, lambda size: _SAMPLE_SIZE) or ()]
    return [*map(_confirmed, answers, samples or [UNKNOWN] * len(answers))]


def is_refused_by_onnx(node: Node) -> bool:
    """Whether onnx's inference finds that a node's inputs do not fit it, whatever their dynamic sizes."""
    return _infer(node, lambda size: None) is None


def _confirmed(answer: TensorType, sample: TensorType) -> TensorType:
    if answer.shape is None:
        return answer
    if sample.shape is None or sample.rank != answer.rank:
        return tensor_type(answer.elem_type, [FRESH if size == 0 else size for size in answer.shape])
    pairs = zip(answer.shape, sample.shape, strict=True)
    return tensor_type(answer.elem_type, [FRESH if isinstance(a, int) and a != b else a for a, b in pairs])


def _infer(node: Node, spell: Callable[[Dim], int | str | None]) -> list[TypeProto] | None:
    """The output types; empty if onnx cannot be asked, and None if it refuses the node."""
    signature = node.op.signature
    present = {f"x{slot}": value for slot, value in enumerate(node.inputs) if value.type is not ABSENT}
    if signature is None or node.subgraphs or not all(value.type.elem_type for value in present.values()):
        return []
    types: dict[str, TypeProto] = {}
    data: dict[str, TensorProto] = {}
    for name, value in present.items():
        dims = None if value.shape is None else [d if isinstance(d, int) else spell(d) for d in value.shape]
        types[name] = helper.make_tensor_type_proto(value.type.elem_type, dims)
        if value.type.numbers is not None and value.type.fixed_shape is not None:
            data[name] = helper.make_tensor(
                name, value.type.elem_type, value.type.fixed_shape, value.type.numbers
            )
    proto = standalone_node(node)
    imports = [helper.make_opsetid(proto.domain, node.op.version)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            signature.schema, proto, types, data, opset_imports=imports
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
        IndexError,
    ):
        return None
    return [inferred.get(name, TypeProto()) for name in proto.output]


def _from_onnx(inferred: TypeProto, sizes: dict[str, Dim]) -> TensorType:
    tensor = inferred.tensor_type
    if not tensor.HasField("shape"):
        return tensor_type(tensor.elem_type)
    dims = tensor.shape.dim
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else sizes.get(d.dim_param, FRESH)
        for d in dims
    ]
    return tensor_type(tensor.elem_type, shape)
