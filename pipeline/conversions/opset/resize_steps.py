"""Steps for Resize, its predecessor Upsample, and the other operators that sample an image."""

import numpy as np

from burnish.pipeline.conversions.opset.call import Call, NotConvertibleError, Result, down_from, up_to
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.types import Array
from burnish.pipeline.passes.builder import Operand

_COORDINATES = "coordinate_transformation_mode"
_ROI, _SCALES, _SIZES = 1, 2, 3
_EMPTY = np.zeros(0, np.float32)


def _scales(call: Call) -> Array | None:
    """The factor of each axis, if it is known: given, or the quotient of fixed sizes."""
    if call.optional(_SIZES) is None or call.size(0, _SIZES) == 0:
        return call.static(_SCALES)
    if (sizes := call.static(_SIZES)) is None:
        return None
    own = [call.size(axis) for axis in range(len(sizes))]
    return sizes.astype(np.float32) / np.array(own, np.float32) if all(own) else None


def _are_whole(scales: Array | None) -> bool:
    return scales is not None and bool((scales == np.floor(scales)).all())


@up_to(7, "Upsample")
def _scales_of_all_axes(call: Call) -> None:
    call.attributes["scales"] = (1.0, 1.0, call.pop("height_scale"), call.pop("width_scale"))
    if call.get("mode") == "bilinear":
        call.attributes["mode"] = "linear"


@up_to(9, "Upsample")
def _scales_to_input(call: Call) -> None:
    call[1] = np.array(call.pop("scales"), np.float32)


@down_from(9, "Upsample")
def _scales_to_attribute(call: Call) -> None:
    scales = call.take(1, "scales")
    assert scales is not None
    call.attributes["scales"] = tuple(scales.tolist())


@up_to(10, "Upsample")
def _upsample_is_renamed(call: Call) -> Result:
    return _asymmetric(call, call[0], call[1], "floor")


@down_from(10, "Resize")
def _resize_gets_its_old_name(call: Call) -> None:
    if (scales := call.static(1)) is None or scales.min() < 1:
        raise NotConvertibleError(
            "Upsample takes its place there, whose scales must be known to be at least 1"
        )
    call.op_type = "Upsample"


@up_to(11, "Resize")
def _rounding_by_attribute(call: Call) -> Result:
    """Opset 10 rounds an index up along an axis that shrinks, and down along one that grows."""
    scales, one = call.static(1), np.array(1, np.float32)
    if call.get("mode") != "nearest" or (scales is not None and scales.min() >= 1):
        return _asymmetric(call, call[0], call[1], "floor")
    if scales is not None and scales.max() <= 1:
        return _asymmetric(call, call[0], call[1], "ceil")
    shrunk = _asymmetric(call, call[0], call.op("Min", call[1], one), "ceil")
    return _asymmetric(call, shrunk, call.op("Max", call[1], one), "floor")


def _asymmetric(call: Call, image: Operand, scales: Operand, rounding: str) -> Value:
    attributes = {"mode": call.get("mode"), _COORDINATES: "asymmetric", "nearest_mode": rounding}
    if call.context.target == 10:
        return call.context.emit(Call(call.context, "Resize", 10, call.inputs, {"mode": call.get("mode")}))[0]
    return call.op("Resize", image, None, scales, **attributes)


@down_from(11, "Resize")
def _resize_without_attributes(call: Call) -> None:
    mode, coordinates, rounding = call.get("mode"), call.pop(_COORDINATES), call.pop("nearest_mode")
    scales = _scales(call)
    if mode == "linear":
        is_alike = coordinates == "asymmetric"
    elif mode != "nearest" or scales is None:
        is_alike = False
    elif coordinates == "asymmetric":
        is_alike = (rounding == "floor" and scales.min() >= 1) or (rounding == "ceil" and scales.max() <= 1)
    elif coordinates == "tf_half_pixel_for_nn":
        is_alike = rounding == "floor" and _are_whole(scales)
    else:
        is_alike = coordinates.endswith("half_pixel") and rounding.startswith("round") and _are_whole(scales)
    if not is_alike:
        raise NotConvertibleError(f"it has no mode {mode!r} with the coordinates {coordinates!r} there")
    if call.optional(_SIZES) is not None and call.size(0, _SIZES) != 0:
        sizes = call.static(_SIZES)
        own = np.array([call.size(axis) or 0 for axis in range(call.rank())], np.float32)
        if scales is None or (np.floor(own * scales) != sizes).any():
            raise NotConvertibleError("it takes no sizes there, and no scales are known to give them")
        call[_SCALES] = scales
    call.inputs = [call[0], call[_SCALES]]
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        call.pop(name)


@up_to(13, "Resize")
def _optional_inputs(call: Call) -> None:
    for slot in (_ROI, _SCALES):
        if call.optional(slot) is not None and call.size(0, slot) == 0:
            call[slot] = None
    if call.get(_COORDINATES) == "tf_half_pixel_for_nn":
        # Its coordinates are those of half_pixel plus a half.
        rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(call.get("nearest_mode"))
        if call.get("mode") != "nearest" or rounding is None:
            raise NotConvertibleError(
                "tf_half_pixel_for_nn is gone there, and no other mode picks the same elements"
            )
        call.attributes |= {_COORDINATES: "half_pixel", "nearest_mode": rounding}


@down_from(13, "Resize")
def _required_inputs(call: Call) -> None:
    for slot in (_ROI, _SCALES):
        call[slot] = call.optional(slot) or _EMPTY


@down_from(18, "Resize")
def _arguments_for_all_axes(call: Call) -> None:
    given = [slot for slot in (_ROI, _SCALES, _SIZES) if call.optional(slot) and call.size(0, slot) != 0]
    if _SIZES not in given:
        call.pop("keep_aspect_ratio_policy")
    if (axes := call.pop("axes")) is not None:
        rank = call.rank()
        axes = [axis % rank for axis in axes]
        for slot in given:
            sides = 2 if slot == _ROI else 1
            untouched = np.repeat([0, 1][-sides:], rank).astype(call.dtype(slot))
            joined = call.op(
                "Concat", call.op("Shape", call[0]) if slot == _SIZES else untouched, call[slot], axis=0
            )
            order = [
                sides * rank + side * len(axes) + axes.index(axis) if axis in axes else side * rank + axis
                for side in range(sides)
                for axis in range(rank)
            ]
            call[slot] = call.op("Gather", joined, order)
    if call.get("mode") == "nearest":
        call.pop("antialias")


@down_from(19, "Resize")
def _without_symmetric_pixels(call: Call) -> None:
    """They differ from half_pixel only where a scale gives a size that has to be rounded."""
    if call.get(_COORDINATES) == "half_pixel_symmetric":
        by_sizes = call.optional(_SIZES) is not None and call.get("keep_aspect_ratio_policy") == "stretch"
        if not (by_sizes or _are_whole(call.static(_SCALES))):
            raise NotConvertibleError("the coordinates 'half_pixel_symmetric' came with opset 19")
        call.attributes[_COORDINATES] = "half_pixel"


@up_to(20, "GridSample")
def _modes_for_any_rank(call: Call) -> None:
    call.attributes["mode"] = call.get("mode").removeprefix("bi")


@down_from(20, "GridSample")
def _modes_for_images(call: Call) -> None:
    if call[0].type.rank not in (None, 4):
        raise NotConvertibleError("it takes only images of rank 4 there")
    call.attributes["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(
        call.get("mode"), call.get("mode")
    )


@up_to(16, "RoiAlign")
def _old_coordinates_by_name(call: Call) -> None:
    call.attributes[_COORDINATES] = "output_half_pixel"


@down_from(16, "RoiAlign")
def _only_the_old_coordinates(call: Call) -> None:
    if call.pop(_COORDINATES) != "output_half_pixel":
        raise NotConvertibleError("the coordinates 'half_pixel' came with opset 16")
