"""Algebraic simplification removes arithmetic and logic that has no effect, and merges what is left."""

import math

import numpy as np

from burnish.pipeline.graph.arguments import reduced_axes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import BOOL, DOUBLE, DTYPES, FLOAT, FLOATS
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.patterns import (
    constant_operand,
    fits_within,
    float_array,
    is_power_of_two,
    only_reader,
    same_shape,
    scalar,
    scalar_operand,
    uniform,
)

_NEUTRAL = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Pow": 1, "Sub": 0, "Xor": False}
_ORDERED = frozenset({"Div", "Pow", "Sub"})
_IDEMPOTENT = frozenset({"Abs", "Ceil", "Floor", "Relu", "Round", "Sign"})
_CLAMPS = ("Clip", "Max", "Min", "Relu")
_OPPOSITES = {"Greater": "LessOrEqual", "Less": "GreaterOrEqual"}
_OPPOSITES |= {opposite: kind for kind, opposite in _OPPOSITES.items()}


@node_pass(*_NEUTRAL)
def remove_neutral_arithmetic(node: Node, build: Builder) -> Value | None:
    """Removes `x + 0`, `x * 1` and other operations with a neutral constant, unless they broadcast.

    `x + 0` turns -0.0 into 0.0, so it is kept where the result reaches a divisor.
    """
    if (operands := constant_operand(node)) is None:
        return None
    variable, constant = operands
    if uniform(constant) != _NEUTRAL[node.op.kind] or (
        node.op.kind in _ORDERED and constant is node.inputs[0]
    ):
        return None
    if not fits_within(constant, variable):
        return None
    if node.op.kind in ("Add", "Sub") and (zeros := float_array(constant)) is not None:
        # Only x - 0.0 and x + -0.0 keep the sign of -0.0.
        keeps_sign = (np.signbit(zeros) == (node.op.kind == "Add")).all()
        return variable if keeps_sign or build.may_flip_zero(node.output) else None
    return variable


@node_pass("And", "Max", "Mean", "Min", "Or", "Sum")
def remove_lone_operands(node: Node, build: Builder) -> Value | None:
    """Removes a Sum or Mean of one value, and a Max, Min, And or Or of a value with itself."""
    first, kind = node.inputs[0], node.op.kind
    if len(node.inputs) > 1 and kind in ("Mean", "Sum"):
        return None
    return first if all(value is first for value in node.inputs) else None


@node_pass(*_IDEMPOTENT, "Neg", "Not")
def remove_repeats(node: Node, build: Builder) -> Value | None:
    """Removes a repeated Relu, Abs, Sign or rounding operator, and cancels a double Not or Neg."""
    inner = node.inputs[0].producer
    if inner is None or inner.op.kind != node.op.kind:
        return None
    return inner.output if node.op.kind in _IDEMPOTENT else inner.inputs[0]


@node_pass("Where")
def simplify_where(node: Node, build: Builder) -> Value | None:
    """Removes a Where whose condition is constant or whose branches are the same value.

    A Not on the condition is removed by swapping the branches.
    """
    condition, yes, no = node.inputs
    if (negation := condition.produced_by("Not")) is not None:
        return build.like(node, negation.inputs[0], no, yes)
    if yes.type.elem_type == BOOL and (uniform(yes), uniform(no)) == (True, False):
        return condition if same_shape(condition, node.output) else None
    choice = True if yes is no else uniform(condition)
    chosen = None if choice is None else yes if choice else no
    # onnxruntime's Where turns -0.0 into 0.0.
    is_same = chosen is not None and same_shape(chosen, node.output) and build.may_flip_zero(node.output)
    return chosen if is_same else None


@node_pass("Not", fusion=True)
def invert_comparisons(node: Node, build: Builder) -> Value | None:
    """Replaces the Not of an integer comparison with the opposite comparison.

    Comparisons of floats are kept, because both are false for NaN.
    """
    inner = node.inputs[0].only_from(*_OPPOSITES)
    if inner is None or not build.has(opposite := _OPPOSITES[inner.op.kind]):
        return None
    dtype = DTYPES.get(inner.inputs[0].type.elem_type)
    is_common_integer = dtype is not None and dtype.kind == "i" and dtype.itemsize >= 4
    return build.op(opposite, *inner.inputs) if is_common_integer else None


@node_pass("Neg", fusion=True)
def absorb_negation(node: Node, build: Builder) -> None:
    """Rewrites `a + -b` as `a - b`, and `a - -b` as `a + b`."""
    negated = node.outputs[0]
    if (reader := only_reader(negated, "Add", "Sub")) is None:
        return
    is_first = reader.inputs[0] is negated
    if reader.op.kind == "Add" or not is_first:
        build.anchor = reader
        kind = "Sub" if reader.op.kind == "Add" else "Add"
        build.replace(reader.output, build.op(kind, reader.inputs[is_first], node.inputs[0]))


@node_pass("Sqrt", fusion=True)
def divide_by_root(node: Node, build: Builder) -> None:
    """Rewrites `a * (1 / sqrt(b))` as `a / sqrt(b)`, the form in which runtimes find a normalization."""
    root = node.output
    if (inverse := only_reader(root, "Div", "Reciprocal")) is None:
        return
    numerator = inverse.inputs[0]
    if inverse.op.kind == "Div" and not (scalar(numerator) == 1 and fits_within(numerator, root)):
        return
    if (product := only_reader(inverse.output, "Mul")) is None:
        return
    # The root of a variance and an epsilon is no exact number.
    is_norm = scalar_operand(node.inputs[0].produced_by("Add")) is not None
    if build.may_round(product.output, approximate=is_norm):
        build.anchor = product
        build.replace(
            product.output, build.op("Div", product.inputs[product.inputs[0] is inverse.output], root)
        )


@node_pass("Add", "Div", "Mul", "Sub", fusion=True)
def merge_constant_steps(node: Node, build: Builder) -> Value | None:
    """Merges two integer additions of constants, or two float32 scalings if one is by a power of two.

    Any other pair would round differently once it is merged.
    """
    if (outer := scalar_operand(node)) is None:
        return None
    family = ("Div", "Mul") if node.op.kind in ("Div", "Mul") else ("Add", "Sub")
    first = outer[0].only_from(*family)
    if first is None or (inner := scalar_operand(first)) is None:
        return None
    steps = [(first.op.kind, inner[1]), (node.op.kind, outer[1])]
    elem_type = node.output.type.elem_type
    if elem_type == FLOAT and "Mul" in family:
        (kind, number), (exact_kind, exact) = sorted(steps, key=lambda step: is_power_of_two(step[1]))
        if not is_power_of_two(exact) or not 1e-20 < abs(number) < 1e20:
            return None
        return build.op(
            kind, inner[0], np.array(number * exact if kind == exact_kind else number / exact, "float32")
        )
    if elem_type in DTYPES and DTYPES[elem_type].kind == "i" and "Add" in family:
        total = sum(number if kind == "Add" else -number for kind, number in steps)
        if abs(total) <= np.iinfo(DTYPES[elem_type]).max:
            return build.op("Add", inner[0], np.array(total, DTYPES[elem_type]))
    return None


@node_pass(*_CLAMPS, fusion=True)
def merge_clips(node: Node, build: Builder) -> Value | None:
    """Merges two consecutive clamps (Clip, Relu, or Max or Min with a constant) into one Clip."""
    inner = node.inputs[0].producer or node.inputs[-1].producer
    if inner is None or inner.op.kind not in _CLAMPS or inner.output.uses != 1:
        return None
    first, second, elem_type = _clamp(inner), _clamp(node), node.output.type.elem_type
    if first is None or second is None or second[0] is not inner.output or elem_type not in FLOATS:
        return None
    low, high = max(first[1], second[1]), min(first[2], second[2])
    # onnxruntime clips doubles only from opset 12 on.
    if not -math.inf < low <= high < math.inf or (elem_type == DOUBLE and build.opset < 12):
        return None
    if low <= 0 <= high and not build.may_flip_zero(node.output):
        return None
    if build.opset < 11:
        return build.op("Clip", first[0], min=low, max=high)
    return build.op("Clip", first[0], np.array(low, DTYPES[elem_type]), np.array(high, DTYPES[elem_type]))


def _clamp(node: Node) -> tuple[Value, float, float] | None:
    """The value that a node holds within constant limits, and those limits."""
    if node.op.kind in ("Clip", "Relu"):
        bounds = clip_bounds(node)
        return bounds and (node.inputs[0], *bounds)
    if len(node.inputs) != 2 or (operands := scalar_operand(node)) is None or math.isnan(operands[1]):
        return None
    source, limit = operands
    return (source, limit, math.inf) if node.op.kind == "Max" else (source, -math.inf, limit)


def clip_bounds(node: Node) -> tuple[float, float] | None:
    """The limits of a Clip or a Relu, if they are constant."""
    bounds = [
        node.attribute("min", 0.0 if node.op.kind == "Relu" else -math.inf),
        node.attribute("max", math.inf),
    ]
    for index in (1, 2):
        if (given := node.optional(index)) is not None:
            bounds[index - 1] = scalar(given)
    low, high = bounds
    return (low, high) if low is not None and high is not None and low <= high else None


@node_pass("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def remove_trivial_reductions(node: Node, build: Builder) -> Value | None:
    """Removes a reduction that keeps its axes, if each of them has size 1."""
    source = node.inputs[0]
    if source.shape is None or source.shape != node.outputs[0].shape:
        return None
    axes = reduced_axes(node, len(source.shape))
    is_trivial = axes is not None and all(source.shape[axis] == 1 for axis in axes)
    return source if is_trivial and build.may_flip_zero(node.output) else None
