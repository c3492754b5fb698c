"""Steps for the elementwise operators, the reductions and Cast."""

import functools

import numpy as np
from onnx import TensorProto

from burnish.pipeline.conversions.opset.call import (
    TO_THE_END,
    Call,
    NotConvertibleError,
    Result,
    down_from,
    up_to,
)
from burnish.pipeline.conversions.opset.layout_steps import count_from_the_front, to_attribute, to_input
from burnish.pipeline.graph.kinds import REDUCTIONS
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.types import DOUBLE, FLOAT, FLOATS, INT32, INT64

_REDUCTIONS_BUT_SUM = " ".join(REDUCTIONS - {"ReduceSum"})


@up_to(7, "Add And Div Equal Greater Less Mul Or Pow Sub Xor")
def _broadcast_from_the_back(call: Call) -> None:
    if (axis := call.pop("axis")) is not None and call.get("broadcast"):
        _align(call, 1, axis % call.rank())


@up_to(7, "PRelu")
def _slope_of_each_channel(call: Call) -> None:
    if call.rank(1) == 1 and call.size(0, 1) != 1:
        _align(call, 1, 1)


def _align(call: Call, slot: int, axis: int) -> None:
    """Make an input's axes meet those of the first input from this axis on."""
    if axes := range(call.rank(slot), call.rank() - axis):
        call[slot] = call.op("Unsqueeze", call[slot], axes)


@down_from(8, "Max Mean Min Sum")
def _without_broadcasting(call: Call) -> Result:
    if call[0].type.elem_type == TensorProto.UINT32:
        raise NotConvertibleError("only float64 holds its uint32 there, and onnxruntime lacks that kernel")
    shapes = {value.shape for value in call.inputs if value}
    if len(call.inputs) == 1 or (len(shapes) == 1 and None not in shapes):
        return None
    if call.op_type in ("Max", "Min"):
        raise NotConvertibleError("it does not broadcast there")
    total = functools.reduce(functools.partial(call.op, "Add"), call.inputs)
    return call.op("Div", total, call.like_input(len(call.inputs))) if call.op_type == "Mean" else total


@down_from(12, "Max Min")
def _integer_extremes(call: Call) -> Result:
    if call[0].type.elem_type not in (INT32, INT64):
        return None
    comparison, result = "Greater" if call.op_type == "Max" else "Less", call[0]
    for other in call.inputs[1:]:
        result = call.op("Where", call.op(comparison, other, result), other, result)
    return result


@down_from(14, "Relu")
def _integer_relu(call: Call) -> Result:
    return call.op("Max", call[0], call.like_input(0)) if call[0].type.elem_type in (INT32, INT64) else None


@up_to(11, "Clip")
def _bounds_to_inputs(call: Call) -> None:
    for slot, name in enumerate(("min", "max"), 1):
        if name in call.attributes:
            limits = np.finfo(call.dtype())
            call[slot] = call.like_input(np.clip(call.pop(name), float(limits.min), float(limits.max)))


@down_from(12, "Clip")
def _integer_clip(call: Call) -> Result:
    return _clip_by_extremes(call) if call[0].type.elem_type not in (0, *FLOATS) else None


@down_from(11, "Clip")
def _bounds_to_attributes(call: Call) -> Result:
    low, high = call.static(1), call.static(2)
    is_static = all(call.optional(slot) is None or call.static(slot) is not None for slot in (1, 2))
    are_crossed = low is not None and high is not None and low > high
    if not is_static or are_crossed or call[0].type.elem_type == DOUBLE:
        return _clip_by_extremes(call)
    for slot, name in enumerate(("min", "max"), 1):
        if (bound := call.take(slot, name)) is not None:
            call.attributes[name] = float(bound.item())
    return None


def _clip_by_extremes(call: Call) -> Value:
    result = call[0]
    for slot, op_type in enumerate(("Max", "Min"), 1):
        if (bound := call.optional(slot)) is not None:
            result = call.op(op_type, result, bound)
    return result


@down_from(12, "Pow")
def _power_of_one_type(call: Call) -> Result:
    base, exponent = call[0].type.elem_type, call[1].type.elem_type
    if not (base and exponent) or (base == exponent and base in FLOATS):
        return None
    common = FLOAT if base == FLOAT and exponent != DOUBLE else DOUBLE
    return call.cast(call.op("Pow", call.cast(call[0], common), call.cast(call[1], common)), base)


@down_from(11, "Equal")
def _equal_floats(call: Call) -> Result:
    if call[0].type.elem_type not in FLOATS:
        return None
    differ = [call.op(kind, call[0], call[1]) for kind in ("Less", "Greater")]
    differ += [call.op("IsNaN", value) for value in call.inputs]
    return call.op("Not", functools.reduce(functools.partial(call.op, "Or"), differ))


@down_from(10, "IsInf")
def _beyond_the_largest(call: Call) -> Result:
    largest = np.finfo(call.dtype()).max if call.elem_type() in FLOATS else np.nan
    if np.isnan(largest):
        return None
    above = call.op("Greater", call[0], call.like_input(largest if call.get("detect_positive") else np.inf))
    below = call.op("Less", call[0], call.like_input(-largest if call.get("detect_negative") else -np.inf))
    return call.op("Or", above, below)


@down_from(11, "Round")
def _round_half_to_even(call: Call) -> Result:
    half, two = call.like_input(0.5), call.like_input(2)
    floor = call.op("Floor", call[0])
    fraction = call.op("Sub", call[0], floor)
    even = call.op("Mul", call.op("Floor", call.op("Mul", floor, half)), two)
    is_odd_tie = call.op("And", call.op("Less", even, floor), call.op("Not", call.op("Less", fraction, half)))
    goes_up = call.op("Or", call.op("Greater", fraction, half), is_odd_tie)
    return call.op("Add", floor, call.cast(goes_up, call.elem_type()))


@down_from(28, "Mod")
def _floored_float_remainder(call: Call) -> Result:
    if call.get("fmod") or call[0].type.elem_type not in FLOATS:
        return None
    return _with_the_divisors_sign(call, call.op("Mod", call[0], call[1], fmod=1))


@down_from(10, "Mod")
def _remainder_by_division(call: Call) -> Result:
    if call[0].type.elem_type not in (INT32, INT64):
        return None
    remainder = call.op("Sub", call[0], call.op("Mul", call.op("Div", call[0], call[1]), call[1]))
    return remainder if call.get("fmod") else _with_the_divisors_sign(call, remainder)


def _with_the_divisors_sign(call: Call, remainder: Value) -> Value:
    is_opposite = call.op("Less", call.op("Mul", remainder, call.op("Sign", call[1])), call.like_input(0))
    return call.op("Where", is_opposite, call.op("Add", remainder, call[1]), remainder)


@up_to(10, "Affine ImageScaler ParametricSoftplus Scale ScaledTanh")
def _experimental_operator(call: Call) -> Result:
    def times(value: Value, name: str) -> Value:
        return call.op("Mul", value, call.like_input(call.get(name, 1.0)))

    if call.op_type == "Scale":
        return times(call[0], "scale")
    if call.op_type == "Affine":
        return call.op("Add", times(call[0], "alpha"), call.like_input(call.get("beta", 0.0)))
    if call.op_type == "ImageScaler":
        return call.op(
            "Add", times(call[0], "scale"), call.like_input(call.get("bias", 0.0)).reshape(-1, 1, 1)
        )
    return times(
        call.op("Tanh" if call.op_type == "ScaledTanh" else "Softplus", times(call[0], "beta")), "alpha"
    )


@up_to(13, "ReduceSum")
@up_to(18, _REDUCTIONS_BUT_SUM)
def _axes_to_input(call: Call) -> None:
    to_input(call, "axes", 1)


@down_from(13, "ReduceSum")
@down_from(18, _REDUCTIONS_BUT_SUM)
def _axes_to_attribute(call: Call) -> Result:
    if call.optional(1) is not None and call.size(0, 1) == 0:
        call[1] = None
    to_attribute(call, "axes", 1)
    if call.pop("noop_with_empty_axes") and "axes" not in call.attributes:
        # Each element is reduced by itself, which may still square it or take its logarithm.
        return call.op(call.op_type, call.op("Unsqueeze", call[0], [0]), [0], keepdims=0)
    return None


down_from(11, " ".join([*REDUCTIONS, "ArgMax", "ArgMin"]))(count_from_the_front)


@down_from(12, "ArgMax ArgMin")
def _last_index_by_reversing(call: Call) -> Result:
    if not call.pop("select_last_index"):
        return None
    axis = call.get("axis")
    backwards = call.op("Slice", call[0], [-1], [-TO_THE_END], [axis], [-1])
    last = call.op("Squeeze", call.op("Sub", call.size_along(axis), [1]), [0])
    return call.op("Sub", last, call.op(call.op_type, backwards, **call.attributes))


@up_to(10, "TopK")
def _count_to_input(call: Call) -> None:
    to_input(call, "k", 1)


@down_from(11, "TopK")
def _smallest_by_negating(call: Call) -> Result:
    call.pop("sorted")
    if call.pop("largest"):
        return None
    if call[0].type.elem_type not in FLOATS:
        raise NotConvertibleError("it finds only the largest elements there")
    values, indices = call.ops("TopK", 2, call.op("Neg", call[0]), call[1], axis=call.get("axis"))
    return call.op("Neg", values), indices


@down_from(10, "TopK")
def _count_to_attribute(call: Call) -> None:
    to_attribute(call, "k", 1)
    [call.attributes["k"]] = call.attributes["k"]


@up_to(6, "Cast")
def _type_by_number(call: Call) -> None:
    call.attributes["to"] = TensorProto.DataType.Value(call.get("to").upper())


@down_from(19, "Cast CastLike QuantizeLinear")
def _no_saturation(call: Call) -> None:
    """It applies only to the 8-bit floats, which came with it."""
    call.pop("saturate")


@down_from(24, "Cast CastLike")
def _no_rounding_mode(call: Call) -> None:
    """It applies only to float8e8m0, which came with it."""
    call.pop("round_mode")


@down_from(15, "CastLike")
def _cast_like_by_cast(call: Call) -> Result:
    return call.op("Cast", call[0], to=call.elem_type(1))
