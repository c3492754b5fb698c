"""Normalization fusion replaces the elementary operators of a layer or RMS normalization by one node."""

import math

import numpy as np

from burnish.pipeline.graph.arguments import reduced_axes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import DTYPES, FLOAT, FLOAT16, Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NoFusionError
from burnish.pipeline.passes.matcher import Any, Match, OneOf, Op, Scalar, pattern_pass, require_fusible
from burnish.pipeline.rules.patterns import fits_within, only_reader, scalar
from burnish.pipeline.rules.views import reshaped


def _first_trailing_axis(mean: Node) -> int | None:
    """For a mean over all axes from one onwards: that axis, counted from the end."""
    rank = mean.inputs[0].type.rank
    if mean.op.kind == "GlobalAveragePool":
        return 2 - rank if rank is not None and rank > 2 else None
    axes = None if rank is None or not mean.attribute("keepdims") else reduced_axes(mean, rank)
    return -len(axes) if axes and rank and min(axes) == rank - len(axes) else None


# tf2onnx writes a mean over all axes after the second as a pool.
_MEANS = ("GlobalAveragePool", "ReduceMean")
_TRAILING = (_first_trailing_axis, "is not a mean over the last axes that keeps them")

x, gain, bias, epsilon = Any(), Any(), Any(), Scalar()
mean = Op(_MEANS, x, shared=True, where=_TRAILING)
difference = Op("Sub", x, mean, shared=True)
centred = OneOf(difference, Any())
mean_square = Op(_MEANS, OneOf(Op("Pow", centred, Scalar(2)), Op("Mul", centred, centred)), where=_TRAILING)
variance = Op("Add", mean_square, epsilon)
deviation = OneOf(Op("Sqrt", variance), Op("Pow", variance, Scalar(0.5)))
inverse = OneOf(Op("Reciprocal", deviation, shared=True), Op("Pow", variance, Scalar(-0.5), shared=True))
quotient = Op("Div", gain, deviation, shared=True)
factor = OneOf(inverse, quotient, Op("Mul", inverse, gain, shared=True))
multiplied_out = Op("Add", Op("Mul", factor, x), Op("Sub", bias, Op("Mul", factor, mean)))
normalized = OneOf(Op("Div", centred, deviation), Op("Mul", factor, centred), multiplied_out)


@pattern_pass(normalized, since_opset=17)
def fuse_normalization(found: Match, build: Builder) -> None:
    """Normalization fusion: replaces a decomposed LayerNormalization or RMSNormalization by that operator.

    LayerNormalization needs opset 17, and RMSNormalization opset 23. The scale and the bias are fused too,
    whether they come last or, as in Keras, are multiplied out.
    """
    result, axis = found.root.output, _first_trailing_axis(found.node(mean_square)) or 0
    is_centred = difference in found
    kind, source = ("LayerNormalization", found[x]) if is_centred else ("RMSNormalization", found[centred])
    if (is_centred and _first_trailing_axis(found.node(mean)) != axis) or found.get(gain) is found[centred]:
        return
    if multiplied_out in found and not is_centred:
        return
    if factor in found and found[factor].uses > 1 + (multiplied_out in found):
        raise NoFusionError(f"{found.node(factor)} is read by other nodes too")
    if result.type.elem_type not in (FLOAT, FLOAT16) or result.type.rank != source.type.rank:
        raise NoFusionError("it does not compute in float32 or float16, or adds an axis")
    shape = tuple(size for size in (source.shape or ())[axis:] if isinstance(size, int))
    if len(shape) != -axis or 0 in shape or not found.scalar(epsilon) > 0:
        raise NoFusionError("the normalized axes have no fixed size, or its epsilon is not positive")
    scale, shift = found.get(gain), found.get(bias)
    if scale is not None and scalar(scale) == 1 and fits_within(scale, source):
        scale = None
    if scale is None and shift is None and (step := _step(result, "Mul", shape)):
        result, scale = step
    if shift is None and is_centred and (step := _step(result, "Add", shape)):
        result, shift = step
    if any(value is not None and value.shape not in _spellings(shape, source) for value in (scale, shift)):
        raise NoFusionError("its scale or its bias does not have the shape of the normalized axes")
    require_fusible(build, result, kind, 17 if is_centred else 23)
    if scale is None:
        dtype = DTYPES[result.type.elem_type]
        if not build.budget.allows(nbytes := math.prod(shape) * dtype.itemsize, ()):
            raise NoFusionError("a scale of ones would add too much to the model's size")
        build.budget.spend(nbytes, ())
        scale = build.constant(np.ones(shape, dtype))
    build.anchor = result.producer
    weights = [reshaped(build, value, shape) if value else None for value in (scale, shift)]
    build.replace(result, build.op(kind, source, *weights, axis=axis, epsilon=found.scalar(epsilon)))


def _spellings(shape: Shape, source: Value) -> list[Shape]:
    """The shapes of a weight that has one number for each element of the normalized axes."""
    return [(1,) * extra + shape for extra in range((source.type.rank or 0) - len(shape) + 1)]


def _step(value: Value, kind: str, shape: Shape) -> tuple[Value, Value] | None:
    """The output and the weight of a Mul or an Add that is all that the value is used for."""
    reader = only_reader(value, kind)
    if reader is None or value.producer is None or reader.graph is not value.producer.graph:
        return None
    weight = reader.inputs[reader.inputs[0] is value]
    return (reader.output, weight) if weight.producer is None and weight.shape == shape else None
