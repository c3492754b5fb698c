"""Makes onnxruntime round to float16 where a GPU would.

On a CPU it computes most float16 operators in float32, and drops the Casts between two of them, so a value
that overflows float16 goes unnoticed. It does not look through two Identities in a row.
"""

from collections.abc import MutableSequence

from onnx import NodeProto, TensorProto, helper

from burnish.pipeline.graph.kinds import ARITHMETIC

_COMPUTING = ARITHMETIC | {"BatchNormalization", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}


def force_rounding(nodes: MutableSequence[NodeProto]) -> None:
    """Put two Identities behind each node that may overflow, in subgraphs too."""
    guarded = []
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                force_rounding(attribute.g.node)
        guarded.append(node)
        if _may_overflow(node):
            name = node.output[0]
            node.output[0], between = f"{name} (computed)", f"{name} (rounded)"
            guarded.append(helper.make_node("Identity", [node.output[0]], [between]))
            guarded.append(helper.make_node("Identity", [between], [name]))
    encoded = [node.SerializeToString() for node in guarded]
    del nodes[:]
    nodes.extend(map(NodeProto.FromString, encoded))


def _may_overflow(node: NodeProto) -> bool:
    to_half = any(each.name == "to" and each.i == TensorProto.FLOAT16 for each in node.attribute)
    return not node.domain and (to_half or node.op_type in _COMPUTING)
