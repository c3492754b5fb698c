"""onnx's own inference, one node at a time, for the operators that have no rule here."""

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper

from burnish.pipeline.analysis.registry import FRESH
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.operator import standard_domain
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import ABSENT, UNKNOWN, TensorType, tensor_type


def standalone_node(node: Node) -> NodeProto:
    """The node's operator, reading `x0`, `x1` and so on, and writing `y0`, `y1` and so on."""
    proto = NodeProto.FromString(node.op.encoded)
    proto.domain = standard_domain(proto.domain)
    proto.input.extend("" if value.type is ABSENT else f"x{slot}" for slot, value in enumerate(node.inputs))
    proto.output.extend("" if value.name == "" else f"y{slot}" for slot, value in enumerate(node.outputs))
    return proto


def infer_with_onnx(node: Node) -> list[TensorType]:
    signature = node.op.signature
    present = {f"x{slot}": value for slot, value in enumerate(node.inputs) if value.type is not ABSENT}
    if signature is None or node.subgraphs or not all(value.type.elem_type for value in present.values()):
        return []
    symbols: dict[Dim, str] = {}
    types: dict[str, TypeProto] = {}
    data: dict[str, TensorProto] = {}
    for name, value in present.items():
        dims = value.shape and [
            d if isinstance(d, int) else symbols.setdefault(d, f"d{len(symbols)}") for d in value.shape
        ]
        types[name] = helper.make_tensor_type_proto(value.type.elem_type, dims)  # type: ignore[arg-type]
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
        return []
    sizes = {name: size for size, name in symbols.items()}
    return [_from_onnx(inferred[name], sizes) if name in inferred else UNKNOWN for name in proto.output]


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
