"""Normalizations that an exporter spelled out."""

import math
from typing import NamedTuple

import numpy as np

from burnish.pipeline.graph.arguments import reduced_axes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import DTYPES, FLOAT, FLOAT16, Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import fits_within, only_reader, scalar, scalar_operand
from burnish.pipeline.rules.views import reshaped

# tf2onnx writes a mean over all axes after the second as a pool.
_MEANS = ("GlobalAveragePool", "ReduceMean")


class _Ending(NamedTuple):
    """The value that is `normalized * scale + bias`. None stands for a 1 or a 0."""

    result: Value
    scale: Value | None = None
    bias: Value | None = None


@node_pass("Pow", "Sqrt", fusion=True)
def fuse_normalization(node: Node, build: Builder) -> None:
    """A spelled-out LayerNormalization (opset 17) or RMSNormalization (opset 23) becomes that operator.

    The scale and the bias go in too, whether they come last or, as in Keras, are multiplied out.
    """
    root = node.output
    shifted = scalar_operand(node.inputs[0].only_from("Add"))
    if build.opset < 17 or shifted is None or root.type.elem_type not in (FLOAT, FLOAT16):
        return
    exponent = 0.5 if node.op.kind == "Sqrt" else (scalar_operand(node) or (None, 0))[1]
    variance, epsilon = shifted
    if abs(exponent) != 0.5 or not epsilon > 0 or (mean_square := variance.only_from(*_MEANS)) is None:
        return
    centred, axis = _base_of_square(mean_square.inputs[0]), _first_trailing_axis(mean_square)
    if centred is None or axis is None:
        return
    shape = tuple(size for size in (centred.shape or ())[axis:] if isinstance(size, int))
    mean = _mean_taken_off(centred, axis)
    kind, source = ("LayerNormalization", mean.inputs[0]) if mean else ("RMSNormalization", centred)
    if len(shape) != -axis or 0 in shape or not build.has(kind):
        return
    if (ending := _ending(root, exponent < 0, centred, mean)) is None:
        return
    result, scale, bias = ending
    if scale is None and bias is None and (step := _step(result, "Mul", shape)):
        result, scale = step
    if bias is None and mean and (step := _step(result, "Add", shape)):
        result, bias = step
    if result.producer is None or result.producer.graph is not node.graph:
        return
    if any(value is not None and value.shape not in _spellings(shape, source) for value in (scale, bias)):
        return
    dtype = DTYPES[root.type.elem_type]
    if scale is None and not build.allowance.allows(math.prod(shape) * dtype.itemsize, ()):
        return
    build.anchor = result.producer
    weights = [reshaped(build, value, shape) if value else None for value in (scale, bias)]
    weights[0] = weights[0] or build.constant(np.ones(shape, dtype))
    build.replace(result, build.op(kind, source, *weights, axis=axis, epsilon=epsilon))


def _spellings(shape: Shape, source: Value) -> list[Shape]:
    """The shapes of a weight that has one number for each element of the normalized axes."""
    return [(1,) * extra + shape for extra in range((source.type.rank or 0) - len(shape) + 1)]


def _other(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]


def _step(value: Value, kind: str, shape: Shape) -> tuple[Value, Value] | None:
    """The output and the weight of a Mul or an Add that is all that the value is used for."""
    reader = only_reader(value, kind)
    if reader is None or value.producer is None or reader.graph is not value.producer.graph:
        return None
    weight = _other(reader, value)
    return (reader.output, weight) if weight.producer is None and weight.shape == shape else None


def _ending(root: Value, is_inverse: bool, centred: Value, mean: Node | None) -> _Ending | None:
    """Where the deviation, or its inverse, is applied."""
    factor, scale = root, None
    if not is_inverse:
        division = only_reader(root, "Div", "Reciprocal")
        if division is None or division.inputs[-1] is not root:
            return None
        factor, numerator = division.output, division.inputs[0]
        if numerator is centred:
            return _Ending(factor)
        if numerator is not root and not (scalar(numerator) == 1 and fits_within(numerator, root)):
            scale = numerator
    product = only_reader(factor, "Mul")
    if product is not None and scale is None and _other(product, factor) is not centred:
        factor, scale = product.output, _other(product, factor)
        product = only_reader(factor, "Mul")
    if product is not None:
        return _Ending(product.output, scale) if _other(product, factor) is centred else None
    return _multiplied_out(factor, scale, mean) if mean and factor.uses == 2 else None


def _multiplied_out(factor: Value, scale: Value | None, mean: Node) -> _Ending | None:
    """Finds `x * factor + (bias - mean * factor)`."""
    products = {_other(n, factor): n.output for n in factor.readers() if n.op.kind == "Mul"}
    scaled, offset = products.get(mean.inputs[0]), products.get(mean.output)
    if scaled is None or offset is None:
        return None
    total, difference = only_reader(scaled, "Add"), only_reader(offset, "Sub")
    if total is None or difference is None or difference.inputs[1] is not offset:
        return None
    return _Ending(total.output, scale, difference.inputs[0]) if difference.output in total.inputs else None


def _first_trailing_axis(mean: Node) -> int | None:
    """For a mean over all axes from one onwards: that axis, counted from the end."""
    rank = mean.inputs[0].type.rank
    if mean.op.kind == "GlobalAveragePool":
        return 2 - rank if rank is not None and rank > 2 else None
    axes = None if rank is None or not mean.attribute("keepdims") else reduced_axes(mean, rank)
    return -len(axes) if axes and rank and min(axes) == rank - len(axes) else None


def _base_of_square(value: Value) -> Value | None:
    if (product := value.only_from("Mul")) is not None:
        return product.inputs[0] if product.inputs[0] is product.inputs[1] else None
    power = scalar_operand(value.only_from("Pow"))
    return power[0] if power is not None and power[1] == 2 else None


def _mean_taken_off(value: Value, axis: int) -> Node | None:
    """The mean in `x - mean(x)`."""
    difference = value.produced_by("Sub")
    mean = difference and difference.inputs[1].produced_by(*_MEANS)
    if difference is None or mean is None or mean.inputs[0] is not difference.inputs[0]:
        return None
    return mean if _first_trailing_axis(mean) == axis else None
