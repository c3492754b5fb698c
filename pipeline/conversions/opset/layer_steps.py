"""Steps for pools, normalizations, Softmax, recurrent layers and the other layers of a network."""

import numpy as np

from burnish.pipeline.conversions.opset.call import Call, NotConvertibleError, Result, down_from, up_to
from burnish.pipeline.conversions.opset.layout_steps import count_from_the_front
from burnish.pipeline.graph.nodes import Value

_SOFTMAXES = "Hardmax LogSoftmax Softmax"
_POOLS = "AveragePool LpPool MaxPool"
_RECURRENT = "GRU LSTM RNN"


def _is_last_axis(call: Call) -> bool:
    axis, shape = call.get("axis"), call[0].shape
    return axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:]))


@up_to(13, _SOFTMAXES)
def _softmax_along_one_axis(call: Call) -> Result:
    """It used to work on its axis and all those after it."""
    if _is_last_axis(call):
        return None
    flat = call.op(call.op_type, call.op("Flatten", call[0], axis=call.get("axis")), axis=-1)
    return call.op("Reshape", flat, call.op("Shape", call[0]), allowzero=int(call.context.target >= 14))


@down_from(13, _SOFTMAXES)
def _softmax_along_the_last_axis(call: Call) -> Result:
    call.attributes["axis"] = axis = call.get("axis")
    if _is_last_axis(call):
        return None
    swapped = list(range(call.rank()))
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    result = call.op(call.op_type, call.op("Transpose", call[0], perm=swapped), axis=-1)
    return call.op("Transpose", result, perm=swapped)


down_from(11, _SOFTMAXES)(count_from_the_front)


@down_from(11, "Gemm")
def _gemm_needs_an_addend(call: Call) -> None:
    if call.optional(2) is None:
        call[2] = call.like_input([0])


@down_from(29, "Gemm")
def _gemm_of_matrices(call: Call) -> None:
    if call.rank() != 2:
        raise NotConvertibleError("its first input must be a matrix there")
    if call.get("beta") == 0:
        call[2] = None


@up_to(2, "GlobalLpPool LpPool")
def _integer_norm(call: Call) -> None:
    if (order := call.get("p")) != int(order):
        raise NotConvertibleError("its p must be an integer there")
    call.attributes["p"] = int(order)


@down_from(10, "MaxPool")
@down_from(18, "LpPool")
@down_from(19, "AveragePool")
def _pool_without_dilations(call: Call) -> None:
    if call.op_type != "AveragePool":
        _pool_without_ceil_mode(call)
    if set(call.get("dilations", ())) <= {1}:
        call.pop("dilations")


@down_from(22, _POOLS)
def _pool_that_drops_a_window(call: Call) -> None:
    """Older opsets infer a last window that starts in the padding, which onnxruntime computes in none."""
    if call.get("ceil_mode") and any(overhang < 0 for overhang in _overhangs(call) or ()):
        _pool_without_ceil_mode(call, required=False)


def _pool_without_ceil_mode(call: Call, *, required: bool = True) -> None:
    """Padding at the end makes room for the last window."""
    if not call.get("ceil_mode"):
        return
    overhangs = _overhangs(call)
    pads = call.get("pads", (0,) * 2 * len(overhangs or ()))
    if overhangs is None or (max(overhangs) > 0 and call.get("count_include_pad") and any(pads)):
        if required:
            raise NotConvertibleError("it has no ceil_mode there, and fixed padding cannot stand for it")
        return
    call.pop("ceil_mode")
    if max(overhangs) > 0:
        call.pop("count_include_pad")
        call.pop("auto_pad")
        ends = [
            pad + max(overhang, 0) for pad, overhang in zip(pads[len(overhangs) :], overhangs, strict=True)
        ]
        call.attributes["pads"] = (*pads[: len(overhangs)], *ends)


down_from(10, "AveragePool")(_pool_without_ceil_mode)


def _overhangs(call: Call) -> list[int] | None:
    """How far ceil_mode's last window reaches past the padding, by axis; -1 where it is dropped."""
    kernel = call.get("kernel_shape")
    count, overhangs = len(kernel), []
    pads, ones = call.get("pads", (0,) * 2 * count), (1,) * count
    for axis, (stride, dilation) in enumerate(
        zip(call.get("strides", ones), call.get("dilations", ones), strict=True)
    ):
        if stride == 1 or call.get("auto_pad").startswith("SAME"):
            overhangs.append(0)
        elif (size := call.size(axis + 2)) is None:
            return None
        else:
            room = size + pads[axis] + pads[axis + count] - (kernel[axis] - 1) * dilation - 1
            overhang = -room % stride
            overhangs.append(-1 if overhang and room + overhang >= size + pads[axis] else overhang)
    return overhangs


def _normalized(call: Call, mean: Value, variance: Value, shape: list[int] | None) -> Value:
    def aligned(value: Value) -> Value:
        return call.cast(value if shape is None else call.op("Reshape", value, shape), call.elem_type())

    deviation = call.op("Sqrt", call.op("Add", aligned(variance), call.like_input(call.get("epsilon"))))
    unit = call.op("Div", call.op("Sub", call[0], aligned(mean)), deviation)
    return call.op("Add", call.op("Mul", unit, aligned(call[1])), aligned(call[2]))


@up_to(7, "BatchNormalization")
def _inference_by_one_output(call: Call) -> None:
    if call.get("is_test") and not any(call.used[1:]):
        call.used, call.named = call.used[:1], ()


@up_to(9, "BatchNormalization")
def _statistics_of_each_element(call: Call) -> Result:
    if call.pop("spatial") or call.rank(1) == 1:
        return None
    if any(call.used[1:]):
        raise NotConvertibleError("it has no attribute 'spatial' there")
    return _normalized(call, call[3], call[4], None)


@up_to(14, "BatchNormalization")
def _training_by_attribute(call: Call) -> None:
    """More than one output used to mean training."""
    if any(call.named[1:]):
        call.attributes["training_mode"] = 1
        call.used += [False] * (3 - len(call.used))
    else:
        del call.used[1:]


@down_from(15, "BatchNormalization")
def _parameters_of_one_type(call: Call) -> None:
    if elem_type := call[0].type.elem_type:
        for slot in range(1, 5):
            if call[slot].type.elem_type:
                call[slot] = call.cast(call[slot], elem_type)


@down_from(14, "BatchNormalization")
def _training_by_reductions(call: Call) -> Result:
    if not call.pop("training_mode"):
        return None
    axes, shape = [0, *range(2, call.rank())], [-1] + [1] * (call.rank() - 2)
    mean = call.op("ReduceMean", call[0], axes, keepdims=0)
    centered = call.op("Sub", call[0], call.op("Reshape", mean, shape))
    variance = call.op("ReduceMean", call.op("Mul", centered, centered), axes, keepdims=0)
    old, new = call.like_input(call.get("momentum")), call.like_input(1 - call.get("momentum"))
    running = [
        call.op("Add", call.op("Mul", call[slot], old), call.op("Mul", batch, new))
        for slot, batch in ((3, mean), (4, variance))
    ]
    return _normalized(call, mean, variance, shape), *running


@up_to(21, "GroupNormalization")
def _scale_of_each_channel(call: Call) -> None:
    """Its scale and bias used to have one element for each group."""
    groups = call.get("num_groups")
    per_group = call.op("Div", call.size_along(1), [groups])
    for slot in (1, 2):
        if call.size(0, slot) in (None, groups):
            column = call.op("Unsqueeze", call[slot], [1])
            repeated = call.op("Expand", column, call.op("Concat", [groups], per_group, axis=0))
            call[slot] = call.op("Reshape", repeated, [-1])


@down_from(21, "GroupNormalization")
def _no_older_group_normalization(call: Call) -> None:
    raise NotConvertibleError("the version of opset 18 is deprecated, and has one scale for each group")


@up_to(9, "MeanVarianceNormalization")
def _experimental_normalization(call: Call) -> Result:
    axes = (0, 1, 2, 3) if call.pop("across_channels") else (0, 2, 3)
    if not call.pop("normalize_variance", 1):
        return call.op("Sub", call[0], call.op("ReduceMean", call[0], axes))
    call.attributes.setdefault("axes", axes)
    return None


@down_from(29, "MeanVarianceNormalization")
def _no_epsilon(call: Call) -> None:
    raise NotConvertibleError("it has no epsilon there")


@up_to(10, "Dropout")
@down_from(10, "Dropout")
def _dropout_without_a_mask(call: Call) -> None:
    if any(call.used[1:]):
        raise NotConvertibleError("its mask has another type there")
    del call.used[1:]


@up_to(12, "Dropout")
def _ratio_to_input(call: Call) -> None:
    if "ratio" in call.attributes:
        call[1] = np.array(call.pop("ratio"), np.float32)


@down_from(12, "Dropout")
def _dropout_in_inference(call: Call) -> Result:
    training, ratio = call.take(2, "training mode"), call.static(1)
    if training and (ratio is None or ratio):
        raise NotConvertibleError("it has no training mode there")
    return call[0], call.op("Expand", np.array(True), call.op("Shape", call[0])) if any(
        call.used[1:]
    ) else call[0]


@up_to(3, "GRU")
def _misspelled_default(call: Call) -> None:
    call.attributes.setdefault("direction", "forward")


@down_from(14, _RECURRENT)
def _sequence_first(call: Call) -> Result:
    if not call.pop("layout"):
        return None
    for slot in (0, 5, 6):
        if (value := call.optional(slot)) is not None:
            call[slot] = call.op("Transpose", value, perm=[1, 0, 2])
    results = call.ops(call.op_type, len(call.used), *call.inputs, **call.attributes)
    return [
        call.op("Transpose", result, perm=[1, 0, 2] if slot else [2, 0, 1, 3])
        for slot, result in enumerate(results)
    ]


@up_to(20, "DFT")
def _axis_to_input(call: Call) -> None:
    call[2] = np.array(call.pop("axis"), np.int64)


@down_from(20, "DFT")
def _axis_to_attribute(call: Call) -> None:
    axis = call.take(2, "axis")
    call.attributes["axis"] = -2 if axis is None else int(axis.item())


@up_to(29, "HammingWindow")
def _old_coefficients(call: Call) -> None:
    call.attributes |= {"alpha": 25 / 46, "beta": 21 / 46}


@down_from(29, "HammingWindow")
def _new_coefficients(call: Call) -> None:
    raise NotConvertibleError("its coefficients are fixed at other values there")
