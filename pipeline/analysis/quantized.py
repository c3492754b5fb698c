"""Recognizing the parts of a quantized model that a runtime turns into integer kernels.

A runtime looks for a unit: DequantizeLinear, one operator, and QuantizeLinear. A rewrite that splits
the operator, shares it or puts a node beside it keeps the values, but loses the kernel.
"""

from onnx import TensorProto

from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.nodes import Node, Value

_DEQUANTIZERS = frozenset({"DequantizeLinear", "com.microsoft::DequantizeLinear"})
_QUANTIZERS = frozenset({"QuantizeLinear", "com.microsoft::QuantizeLinear"})
QUANTIZATION = _DEQUANTIZERS | _QUANTIZERS
_CROSSED = kinds.VIEWS | {"Identity", "MaxPool", "Slice", "Transpose"}
"""Runtimes move a QuantizeLinear or a DequantizeLinear across these."""
_ABSORBED = _CROSSED | {"Clip", "Relu"}
_MAX_STEPS = 4
_MAX_READERS = 16


def is_dequantized(value: Value) -> bool:
    """Whether a value comes from a DequantizeLinear, directly or through views and Transposes."""
    for _ in range(_MAX_STEPS):
        if (node := value.producer) is None or node.op.kind not in _CROSSED:
            return node is not None and node.op.kind in _DEQUANTIZERS
        value = node.inputs[0]
    return False


def reads_quantized(node: Node) -> bool:
    """Whether an operand is dequantized. For a MatMul or a Gemm, that alone gives an integer kernel."""
    return any(map(is_dequantized, node.inputs))


def is_unit(node: Node) -> bool:
    """Whether a node is the operator between a DequantizeLinear and a QuantizeLinear."""
    return reads_quantized(node) and any(_gets_quantized(value, _MAX_STEPS) for value in node.outputs)


def _gets_quantized(value: Value, steps: int) -> bool:
    return any(
        reader.op.kind in _QUANTIZERS
        or (steps and reader.op.kind in _ABSORBED and _gets_quantized(reader.outputs[0], steps - 1))
        for reader in value.readers()[:_MAX_READERS]
    )


def is_moved_as_int8(node: Node) -> bool:
    """Whether a runtime would quantize this DequantizeLinear's output to int8 again, behind a view."""
    if node.kind != "DequantizeLinear" or node.inputs[0].constant or not (zero := node.optional(2)):
        return False
    if zero.constant is None or zero.constant.elem_type != TensorProto.INT8 or zero.constant.size != 1:
        return False
    moved = [reader.outputs[0] for reader in node.output.readers() if reader.op.kind in _CROSSED]
    return any(reader.op.kind not in _QUANTIZERS for value in moved for reader in value.readers())


def is_quantized_weight(value: Value) -> bool:
    """Whether this is one layer's weight, or its block scales. TensorRT wants a copy for each layer."""
    return (value.type.rank or 0) > 1 and _reaches_quantization(value)


def _reaches_quantization(value: Value) -> bool:
    readers = value.readers()[:_MAX_READERS]
    moved = [node.outputs[0] for node in readers if node.op.kind in _CROSSED and node.inputs[0] is value]
    return any(node.op.kind in QUANTIZATION for node in readers) or any(
        node.op.kind in QUANTIZATION for each in moved for node in each.readers()[:_MAX_READERS]
    )
