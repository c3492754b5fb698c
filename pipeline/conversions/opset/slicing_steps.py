"""Steps for Slice, Split and Pad."""

import numpy as np

from burnish.pipeline.conversions.opset.call import (
    TO_THE_END,
    Call,
    NotConvertibleError,
    Result,
    down_from,
    up_to,
)
from burnish.pipeline.conversions.opset.layout_steps import count_from_the_front, to_attribute, to_input
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.passes.builder import Operand


@up_to(10, "Slice")
def _bounds_to_inputs(call: Call) -> None:
    for slot, name in enumerate(("starts", "ends", "axes"), 1):
        to_input(call, name, slot)


@down_from(10, "Slice")
def _bounds_to_attributes(call: Call) -> Result:
    for slot, name in enumerate(("starts", "ends", "axes", "steps"), 1):
        to_attribute(call, name, slot)
    count_from_the_front(call)
    steps, starts, ends = call.pop("steps", ()), call.get("starts"), call.get("ends")
    if set(steps) <= {1}:
        return None
    result = call[0]
    for axis, start, end, step in zip(call.get("axes", range(len(steps))), starts, ends, steps, strict=True):
        if step == 1:
            result = call.op("Slice", result, [start], [end], [axis])
        elif (size := call.size(axis)) is None:
            raise NotConvertibleError("it has no steps there, and the size of that axis is not fixed")
        else:
            result = call.op("Gather", result, range(size)[max(start, -size) : end : step], axis=axis)
    return result


@up_to(10, "DynamicSlice")
def _dynamic_slice(call: Call) -> None:
    call.op_type = "Slice"


@up_to(10, "Crop")
def _crop(call: Call) -> Result:
    left, top, right, bottom = call.get("border")
    ends = [-bottom or TO_THE_END, -right or TO_THE_END]
    if (scale := call.get("scale")) is not None:
        ends = [top + scale[0], left + scale[1]]
    return call.op("Slice", call[0], [top, left], ends, [2, 3])


@up_to(2, "Split")
def _first_split(call: Call) -> None:
    to_attribute(call, "split", 1)


@up_to(13, "Split")
def _split_to_input(call: Call) -> None:
    to_input(call, "split", 1)


@down_from(13, "Split")
def _split_to_attribute(call: Call) -> Result:
    if call.optional(1) is None or call.static(1) is not None:
        to_attribute(call, "split", 1)
        return None
    parts: list[Value] = []
    start: Operand = [0]
    for index in range(len(call.used)):
        end = call.op("Add", start, call.op("Gather", call[1], [index]))
        parts.append(call.op("Slice", call[0], start, end, [call.get("axis")]))
        start = end
    return parts


@up_to(18, "Split")
def _split_by_count(call: Call) -> None:
    if call.optional(1) is None:
        call.attributes["num_outputs"] = len(call.used)


@down_from(18, "Split")
def _split_by_sizes(call: Call) -> None:
    """With `num_outputs` the last part may be smaller. Without it, all parts had to be equal."""
    if (count := call.pop("num_outputs")) is None or call.optional(1) is not None:
        return
    if (size := call.size(call.get("axis"))) is not None:
        part = -(-size // count)
        call[1] = [part] * (count - 1) + [size - part * (count - 1)]
    elif count > 1:
        total = call.size_along(call.get("axis"))
        each = call.op("Div", call.op("Add", total, [count - 1]), [count])
        last = call.op("Sub", total, call.op("Mul", each, [count - 1]))
        call[1] = call.op("Concat", *[each] * (count - 1), last, axis=0)


@up_to(2, "Pad")
def _paddings_to_pads(call: Call) -> None:
    call.attributes["pads"] = call.pop("paddings")


@up_to(11, "Pad")
def _pads_to_inputs(call: Call) -> None:
    to_input(call, "pads", 1)
    if fill := call.pop("value"):
        call[2] = call.like_input(fill)


@down_from(11, "Pad")
def _pads_to_attributes(call: Call) -> None:
    to_attribute(call, "pads", 1)
    if (fill := call.take(2, "constant value")) is not None and fill.size:
        call.attributes["value"] = float(fill.item())
        if np.float32(fill.item()) != np.float64(fill.item()) and not np.isnan(fill.item()):
            raise NotConvertibleError("its constant value must be a float32 there")


@down_from(18, "Pad")
def _pads_for_all_axes(call: Call) -> None:
    if (given := call.take(3, "axes")) is None:
        return
    rank = call.rank()
    axes = (given % rank).tolist()
    # Index -1 picks the 0 that is put at the end.
    order = [axes.index(a) + side * len(axes) if a in axes else -1 for side in (0, 1) for a in range(rank)]
    call[1] = call.op("Gather", call.op("Concat", call[1], [0], axis=0), order)


@down_from(19, "Pad")
def _pad_by_wrapping(call: Call) -> Result:
    if call.get("mode") != "wrap":
        return None
    given = call.take(3, "axes")
    axes = range(call.rank()) if given is None else given.tolist()
    pads, result = call.take(1, "pads"), call[0]
    assert pads is not None
    for axis, before, after in zip(axes, *pads.reshape(2, -1).tolist(), strict=True):
        if before or after:
            size = call.op("Squeeze", call.size_along(axis), [0])
            span = call.op("Range", np.array(-before), call.op("Add", size, np.array(after)), np.array(1))
            result = call.op("Gather", result, call.op("Mod", span, size), axis=axis)
    return result
