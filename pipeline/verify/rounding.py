"""Makes onnxruntime round to float16 where a GPU would.

On a CPU it computes most float16 operators in float32, and drops the Casts between two of them, so neither
an overflow nor the loss of digits shows. It does not look through two Identities in a row.
"""

from collections.abc import MutableSequence

from onnx import ModelProto, NodeProto, TensorProto, helper

from burnish.pipeline.graph.kinds import ARITHMETIC, REDUCTIONS, UNARY

_COMPUTING = (ARITHMETIC | REDUCTIONS | UNARY) - {"Identity"} | frozenset(
    """Attention AveragePool BatchNormalization Conv ConvTranspose CumSum DequantizeLinear Einsum GRU Gemm
    GlobalAveragePool GridSample GroupNormalization InstanceNormalization LRN LSTM LayerNormalization
    LogSoftmax LpNormalization MatMul PRelu RMSNormalization RNN Resize RotaryEmbedding
    SimplifiedLayerNormalization Softmax""".split()  # noqa: SIM905
)


def force_rounding(model: ModelProto) -> None:
    """Put two Identities behind each node that computes new numbers, in subgraphs too."""
    _guard(model.graph.node)


def _guard(nodes: MutableSequence[NodeProto]) -> None:
    guarded = []
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _guard(attribute.g.node)
        guarded.append(node)
        if _rounds(node) and node.output and (name := node.output[0]):
            node.output[0], between = f"{name} (computed)", f"{name} (rounded)"
            guarded.append(helper.make_node("Identity", [node.output[0]], [between]))
            guarded.append(helper.make_node("Identity", [between], [name]))
    encoded = [node.SerializeToString() for node in guarded]
    del nodes[:]
    nodes.extend(map(NodeProto.FromString, encoded))


def _rounds(node: NodeProto) -> bool:
    to_half = any(each.name == "to" and each.i == TensorProto.FLOAT16 for each in node.attribute)
    return node.domain == "com.microsoft" or (not node.domain and (to_half or node.op_type in _COMPUTING))
