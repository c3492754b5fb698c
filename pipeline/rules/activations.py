"""Activations that an exporter spelled out."""

from __future__ import annotations

import math
from typing import NamedTuple

from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.types import FLOAT, FLOAT16
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass
from burnish.pipeline.rules.arithmetic import clip_bounds
from burnish.pipeline.rules.patterns import is_about, scalar_operand

_MAX_DEPTH = 4
_CUBIC_COEFFICIENT = 0.044715


class _Product(NamedTuple):
    """A number times some values, however the multiplications were grouped."""

    coefficient: float
    factors: tuple[Value, ...]

    @classmethod
    def of(cls, node: Node, base: Value, depth: int = _MAX_DEPTH) -> _Product | None:
        """What a Mul, Div or Pow computes. `base` is not looked into."""
        kind = node.op.kind
        if (scaled := scalar_operand(node)) is not None:
            inner, number = cls.within(scaled[0], base, depth - 1), scaled[1]
            if kind == "Pow":
                return cls(1, (base,) * int(number)) if scaled[0] is base and number in (2, 3) else None
            return (
                cls(inner.coefficient * (number if kind == "Mul" else 1 / number), inner.factors)
                if number
                else None
            )
        if kind != "Mul":
            return None
        left, right = (cls.within(value, base, depth - 1) for value in node.inputs)
        return cls(left.coefficient * right.coefficient, left.factors + right.factors)

    @classmethod
    def within(cls, value: Value, base: Value, depth: int = _MAX_DEPTH) -> _Product:
        node = value.only_from("Div", "Mul", "Pow") if depth and value is not base else None
        return (node and cls.of(node, base, depth)) or cls(1, (value,))

    def equals(self, coefficient: float, *factors: Value) -> bool:
        is_alike = sorted(self.factors, key=id) == sorted(factors, key=id)
        return is_alike and is_about(self.coefficient, coefficient, factors[0])


def _product_with(gate: Value, base: Value, coefficient: float) -> Node | None:
    """The node that computes `coefficient * base * gate`, if that is all that the gate is used for."""
    value = gate
    for _ in range(_MAX_DEPTH):
        if value.uses != 1 or (node := value.readers()[0]).op.kind not in ("Div", "Mul"):
            return None
        if (product := _Product.of(node, base)) is not None and product.equals(coefficient, base, gate):
            return node
        value = node.output
    return None


def _replace(node: Node, build: Builder, kind: str, source: Value, **attributes: object) -> None:
    build.anchor = node
    build.replace(node.output, build.op(kind, source, **attributes))


@node_pass("Erf", "Tanh", fusion=True)
def fuse_gelu(node: Node, build: Builder) -> None:
    """A spelled-out Gelu, exact or with tanh, becomes that operator (opset 20)."""
    curve = node.outputs[0]
    if build.opset < 20 or curve.uses != 1 or curve.type.elem_type not in (FLOAT, FLOAT16):
        return
    (addition,), scaling = curve.readers(), node.inputs[0].only_from("Div", "Mul")
    if (
        addition.op.kind != "Add"
        or scalar_operand(addition) != (curve, 1)
        or not (scaled := scalar_operand(scaling))
    ):
        return
    is_exact = node.op.kind == "Erf"
    source = scaled[0] if is_exact else _base_of_cubic(scaled[0])
    slope = math.sqrt(0.5 if is_exact else 2 / math.pi)
    if source is None or not _Product.within(node.inputs[0], scaled[0]).equals(slope, scaled[0]):
        return
    if (result := _product_with(addition.output, source, 0.5)) is not None:
        _replace(result, build, "Gelu", source, approximate="none" if is_exact else "tanh")


def _base_of_cubic(value: Value) -> Value | None:
    """The `x` of `x + 0.044715 * x**3`."""
    total = value.only_from("Add")
    for base, cube in (total.inputs, total.inputs[::-1]) if total else ():
        if _Product.within(cube, base).equals(_CUBIC_COEFFICIENT, base, base, base):
            return base
    return None


@node_pass("Clip", "HardSigmoid", fusion=True)
def fuse_hard_swish(node: Node, build: Builder) -> None:
    """A spelled-out HardSwish (opset 14) or HardSigmoid becomes that operator."""
    gate = node.output
    if gate.uses != 1 or gate.type.elem_type not in (FLOAT, FLOAT16):
        return
    if node.op.kind == "HardSigmoid":
        source, coefficient = node.inputs[0], 1.0
        if not is_about(node.attribute("alpha"), 1 / 6, gate) or node.attribute("beta") != 0.5:
            return
    else:
        shifted = scalar_operand(node.inputs[0].only_from("Add"))
        if shifted is None or shifted[1] != 3 or clip_bounds(node) != (0, 6):
            return
        source, coefficient = shifted[0], 1 / 6
    (reader,) = gate.readers()
    if build.has("HardSwish") and (result := _product_with(gate, source, coefficient)) is not None:
        _replace(result, build, "HardSwish", source)
    elif node.op.kind == "Clip" and reader.op.kind in ("Div", "Mul"):
        product = _Product.of(reader, gate)
        if product is not None and product.equals(coefficient, gate):
            _replace(reader, build, "HardSigmoid", source, alpha=1 / 6, beta=0.5)
