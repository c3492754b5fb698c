"""Normalizations that an exporter spelled out."""

import math

import numpy as np

from burnish.pipeline.graph.arguments import reduced_axes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import DTYPES, FLOAT, FLOAT16
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import scalar_operand

_MAX_WIDTH = 2**16


@node_pass("Sqrt", fusion=True)
def fuse_normalization(node: Node, build: Builder) -> None:
    """A spelled-out LayerNormalization (opset 17) or RMSNormalization (opset 23) becomes that operator.

    The scale and the bias that follow it go in through `fold_scale_and_shift`.
    """
    root = node.output
    shifted = scalar_operand(node.inputs[0].only_from("Add"))
    if build.opset < 17 or shifted is None or root.uses != 1 or root.type.elem_type not in (FLOAT, FLOAT16):
        return
    variance, epsilon = shifted
    mean_square, (division,) = variance.only_from("ReduceMean"), root.readers()
    if mean_square is None or division.op.kind != "Div" or division.inputs[1] is not root or epsilon <= 0:
        return
    source, axis = division.inputs[0], _first_trailing_axis(mean_square)
    if axis is None or _base_of_square(mean_square.inputs[0]) is not source:
        return
    shape = [size for size in (source.shape or ())[axis:] if isinstance(size, int)]
    if len(shape) != -axis or not 0 < math.prod(shape) <= _MAX_WIDTH:
        return
    kind = "RMSNormalization"
    if (uncentred := _before_centring(source, axis)) is not None:
        kind, source = "LayerNormalization", uncentred
    if build.has(kind):
        ones = np.ones(shape, DTYPES[root.type.elem_type])
        build.anchor = division
        build.replace(division.output, build.op(kind, source, ones, axis=axis, epsilon=epsilon))


def _first_trailing_axis(mean: Node) -> int | None:
    """For a mean over all axes from one onwards: that axis, counted from the end."""
    rank = mean.inputs[0].type.rank
    axes = None if rank is None or not mean.attribute("keepdims") else reduced_axes(mean, rank)
    return -len(axes) if axes and rank and min(axes) == rank - len(axes) else None


def _base_of_square(value: Value) -> Value | None:
    if (product := value.only_from("Mul")) is not None:
        return product.inputs[0] if product.inputs[0] is product.inputs[1] else None
    power = scalar_operand(value.only_from("Pow"))
    return power[0] if power is not None and power[1] == 2 else None


def _before_centring(value: Value, axis: int) -> Value | None:
    """The `x` of `x - mean(x)`."""
    difference = value.produced_by("Sub")
    mean = difference and difference.inputs[1].produced_by("ReduceMean")
    if difference is None or mean is None or mean.inputs[0] is not difference.inputs[0]:
        return None
    return mean.inputs[0] if _first_trailing_axis(mean) == axis else None
