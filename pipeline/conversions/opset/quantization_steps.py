"""Steps for QuantizeLinear and DequantizeLinear."""

import numpy as np
from onnx import TensorProto, helper

from burnish.pipeline.conversions.opset.call import (
    Call,
    NotConvertibleError,
    Result,
    down_from,
)
from burnish.pipeline.graph.types import FLOAT, INT32
from burnish.pipeline.passes.builder import Operand

_FLOAT8 = range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)
_BYTES = (TensorProto.INT8, TensorProto.UINT8)


def _per_element(call: Call, slot: int, elem_type: int) -> Operand:
    """A scale or zero point as floats that broadcast against the tensor."""
    value = call.cast(call[slot], elem_type)
    if (shape := value.type.fixed_shape) is not None and np.prod(shape) == 1 and len(shape) <= 1:
        return call.op("Reshape", value, []) if shape else value
    axis = call.get("axis") % call.rank()
    if block := call.get("block_size"):
        size = call.op("Squeeze", call.size_along(axis), [0])
        blocks = call.op("Div", call.op("Range", np.array(0), size, np.array(1)), np.array(block))
        return call.op("Gather", value, blocks, axis=axis)
    return call.op("Reshape", value, [-1] + [1] * (call.rank() - axis - 1))


def _is_plain_quantization(call: Call, quantized: int) -> bool:
    """Whether the target's own operator can do it."""
    target = call.context.target
    return (
        target >= 10
        and (quantized in (0, INT32, *_BYTES) or (target >= 19 and quantized in _FLOAT8) or target >= 21)
        and (target >= 21 or not call.get("block_size"))
        and (target >= 19 or call[1].type.elem_type in (0, FLOAT))
        and (target >= 13 or call[1].type.fixed_shape in ((), (1,)))
    )


@down_from(10, "DequantizeLinear")
@down_from(13, "DequantizeLinear")
@down_from(19, "DequantizeLinear")
@down_from(21, "DequantizeLinear")
@down_from(23, "DequantizeLinear")
def _dequantize_by_arithmetic(call: Call) -> Result:
    wanted = call.pop("output_dtype") or call[1].type.elem_type
    if _is_plain_quantization(call, call[0].type.elem_type) and wanted == call[1].type.elem_type:
        if call.context.target < 13:
            call.pop("axis")
        return None
    steps = call.cast(call[0], FLOAT)
    if call.optional(2) is not None:
        steps = call.op("Sub", steps, _per_element(call, 2, FLOAT))
    return call.cast(call.op("Mul", steps, _per_element(call, 1, FLOAT)), wanted or FLOAT)


@down_from(10, "QuantizeLinear")
@down_from(13, "QuantizeLinear")
@down_from(21, "QuantizeLinear")
def _quantize_by_arithmetic(call: Call) -> Result:
    wanted = call.pop("output_dtype") or TensorProto.UINT8
    if (zero := call.optional(2)) is not None:
        wanted = zero.type.elem_type
    elif wanted != TensorProto.UINT8 and (shape := call[1].type.fixed_shape) is not None:
        call[2] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(wanted))
    if _is_plain_quantization(call, wanted) and (wanted == TensorProto.UINT8 or call.optional(2)):
        if call.context.target < 13:
            call.pop("axis")
        return None
    if wanted not in (*_BYTES, TensorProto.INT16, TensorProto.UINT16):
        raise NotConvertibleError("it does not give that type there")
    steps = call.op("Round", call.op("Div", call.cast(call[0], FLOAT), _per_element(call, 1, FLOAT)))
    if call.optional(2) is not None:
        steps = call.op("Add", steps, _per_element(call, 2, FLOAT))
    limits = np.iinfo(np.dtype(helper.tensor_dtype_to_np_dtype(wanted)))
    bounds = np.array([limits.min, limits.max], np.float32)
    return call.cast(call.op("Clip", steps, bounds[0, ...], bounds[1, ...]), wanted)
