"""Steps for the operators that move elements about."""

import numpy as np
from onnx.numpy_helper import to_array

from burnish.pipeline.conversions.opset.call import (
    TO_THE_END,
    Call,
    NotConvertibleError,
    Result,
    down_from,
    up_to,
)
from burnish.pipeline.conversions.opset.definitions import by_definition
from burnish.pipeline.graph.types import BOOL, INT64


def to_input(call: Call, name: str, slot: int) -> None:
    if (given := call.pop(name)) is not None:
        call[slot] = given if isinstance(given, tuple | list) else [given]


def to_attribute(call: Call, name: str, slot: int) -> None:
    if (array := call.take(slot, name)) is not None and array.size:
        call.attributes[name] = tuple(array.ravel().tolist())


def count_from_the_front(call: Call) -> None:
    """Negative axes came with opset 11."""
    axis, axes = call.attributes.get("axis", 0), call.attributes.get("axes", ())
    if axis < 0 or min(axes, default=0) < 0:
        rank = call.rank() + {"Unsqueeze": len(axes), "OneHot": 1}.get(call.op_type, 0)
        if axes:
            call.attributes["axes"] = tuple(each % rank for each in axes)
        else:
            call.attributes["axis"] = axis + rank


down_from(11, "Compress Concat Flatten OneHot Slice Split Squeeze Unsqueeze")(count_from_the_front)


@down_from(11, "Gather")
def _gather_from_the_front(call: Call) -> None:
    count_from_the_front(call)
    if (indices := call.static(1)) is not None and indices.min(initial=0) < 0:
        size = call.op("Squeeze", call.size_along(call.get("axis")), [0])
        call[1] = call.op(
            "Add", indices.astype(np.int64), call.op("Mul", size, (indices < 0).astype(np.int64))
        )


@up_to(4, "Concat")
def _concat_needs_an_axis(call: Call) -> None:
    call.attributes.setdefault("axis", 1)


@up_to(13, "Squeeze Unsqueeze")
def _axes_to_input(call: Call) -> None:
    to_input(call, "axes", 1)


@down_from(13, "Squeeze Unsqueeze")
def _axes_to_attribute(call: Call) -> Result:
    to_attribute(call, "axes", 1)
    return call[0] if call.op_type == "Unsqueeze" and "axes" not in call.attributes else None


@down_from(16, "Identity")
def _identity_of_no_tensor(call: Call) -> Result:
    return None if call[0].type.elem_type else call[0]


@down_from(18, "OptionalGetElement OptionalHasElement")
def _optional_of_a_tensor(call: Call) -> Result:
    given = call.optional(0)
    if given is not None and not given.type.elem_type and call.context.container(given) != "sequence_type":
        return None
    return given if call.op_type == "OptionalGetElement" else call.context.value(np.array(given is not None))


@up_to(5, "Reshape")
def _shape_to_input(call: Call) -> None:
    to_input(call, "shape", 1)


@down_from(14, "Reshape")
def _reshape_without_allowzero(call: Call) -> None:
    """A 0 used to copy the input's size, so the input is given a 0 wherever the shape has one."""
    if not call.pop("allowzero"):
        return
    if (wanted := call[1].type.elements) is not None:
        own = dict(enumerate(call[0].shape or ()))
        # The standard forbids a 0 beside a -1.
        if -1 in wanted or all(
            (isinstance(size, int) and size != 0) or size == own.get(axis) for axis, size in enumerate(wanted)
        ):
            return
    zeros_and_ones = call.cast(call.cast(call[1], BOOL), INT64)
    call[0] = call.op("Expand", call.op("Reshape", call[0], [-1]), zeros_and_ones)


@down_from(15, "Shape")
def _part_of_a_shape(call: Call) -> Result:
    start, end = call.pop("start"), call.pop("end", TO_THE_END)
    return (
        None
        if (start, end) == (0, TO_THE_END)
        else call.op("Slice", call.op("Shape", call[0]), [start], [end])
    )


@up_to(6, "Tile")
def _tile_along_all_axes(call: Call) -> None:
    tiles, axis = call.take(1, "tiles"), call.take(2, "axis")
    assert tiles is not None and axis is not None
    call[1] = [int(tiles.item()) if each == int(axis.item()) else 1 for each in range(call.rank())]


@up_to(11, "Scatter")
def _scatter_is_renamed(call: Call) -> None:
    call.op_type = "ScatterElements"


@down_from(11, "ScatterElements")
def _scatter_gets_its_old_name(call: Call) -> None:
    if call.pop("reduction", "none") != "none":
        raise NotConvertibleError("it has no attribute 'reduction' there")
    count_from_the_front(call)
    call.op_type = "Scatter"


@down_from(29, "ScatterElements ScatterND")
def _scatter_without_means(call: Call) -> None:
    if call.get("reduction") not in ("none", "add", "mul", "max", "min"):
        raise NotConvertibleError(f"the reduction {call.get('reduction')!r} came with opset 29")


@down_from(18, "ScatterElements ScatterND")
def _scatter_without_extremes(call: Call) -> None:
    if call.get("reduction") in ("max", "min"):
        raise NotConvertibleError(f"the reduction {call.get('reduction')!r} came with opset 18")


@down_from(11, "DepthToSpace")
def _depth_to_space_by_columns(call: Call) -> Result:
    if call.get("mode") == "DCR":
        return None
    call.opset = 28  # The first to give it a function body.
    return by_definition(call)


@down_from(14, "Trilu")
def _triangle_by_indices(call: Call) -> Result:
    rows, columns = (
        call.op("Range", np.array(0), call.op("Squeeze", call.size_along(axis), [0]), np.array(1))
        for axis in (-2, -1)
    )
    diagonal = call.op("Unsqueeze", rows, [1])
    if (shift := call.optional(1)) is not None:
        diagonal = call.op("Add", diagonal, shift)
    outside = call.op("Less" if call.get("upper") else "Greater", columns, diagonal)
    if call.elem_type() == BOOL:
        return call.op("And", call[0], call.op("Not", outside))
    return call.op("Where", outside, call.like_input(0), call[0])


@down_from(11, "Range")
def _range_by_counting(call: Call) -> Result:
    start, limit, delta = call[0], call[1], call.static(2)
    if delta is None or delta.dtype.kind != "i" or all(call.static(slot) is not None for slot in (0, 1)):
        return None
    span = call.op("Sub", limit, start) if delta > 0 else call.op("Sub", start, limit)
    count = call.cast(
        call.op("Div", call.op("Add", span, np.array(abs(delta) - 1)), np.array(abs(delta))), INT64
    )
    ones = call.op("Expand", np.array(True), call.op("Reshape", call.op("Max", count, np.array(0)), [1]))
    indices = call.cast(call.op("Squeeze", call.op("NonZero", ones), [0]), call.elem_type())
    return call.op("Add", call.op("Mul", indices, delta), start)


@down_from(9, "ConstantOfShape")
def _fill_by_expanding(call: Call) -> Result:
    fill = call.get("value")
    return call.op(
        "Expand", np.zeros((), np.float32) if fill is None else to_array(fill).reshape(()), call[0]
    )
