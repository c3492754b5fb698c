"""What a pass uses to change a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish.pipeline.analysis.evaluator import Evaluator
from burnish.pipeline.analysis.inference import Inference
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import Operator, signature
from burnish.pipeline.passes.allowance import Allowance

Operand = Value | npt.NDArray[Any] | Sequence[int] | None
"""A value, an array or a list of int64 to make a constant of, or None for an input left out."""


class Builder:
    """Adds nodes and constants and replaces values. What is built but not used is dropped again."""

    def __init__(self, model: Model, revisit: Callable[[list[Node]], None], *, explain: bool) -> None:
        self.model = model
        self.inference = Inference(model)
        self.evaluator = Evaluator()
        self.allowance = Allowance(model.stored_bytes)
        self.revisit = revisit
        """Offers nodes to the node passes again."""
        self.anchor: Node | None = None
        """New nodes go where this one is; without one, into the main graph."""
        self.postponed: list[Node] = []
        """Nodes to offer again in the next round, when use counts may have dropped."""
        self.edits = 0
        self.built: list[tuple[Node, Node | None]] = []
        self.notes: list[str] | None = [] if explain else None

    @property
    def opset(self) -> int:
        """The model's version of the standard operator set."""
        return self.model.opset

    def has(self, kind: str) -> bool:
        """Whether the model's opset has this operator."""
        return signature("", kind, self.opset) is not None

    def constant(self, elements: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
        return self.model.constants.of(np.asarray(elements, dtype))

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> Value:
        """Add a standard operator with one output."""
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, output_count: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        """Add a standard operator with several outputs."""
        values = self._values(inputs)
        return self._add(self.model.operators.make(kind, attributes, len(values), output_count), values, None)

    def like(self, node: Node, *inputs: Operand, **attributes: Any) -> Value:
        """Add a successor to a node: the same operator and name, with other inputs or attributes."""
        values, operator = self._values(inputs), node.op
        if attributes or len(values) != len(node.inputs):
            kept = {given.name: operator.attributes[given.name] for given in operator.proto.attribute}
            changed = {name: value for name, value in (kept | attributes).items() if value is not None}
            operator = self.model.operators.make(node.kind, changed, len(values), len(node.outputs))
        return self._add(operator, values, node)[0]

    def replace(self, old: Value, new: Value) -> None:
        """Make all that reads `old` read `new`, which must not depend on it, and drop what that frees."""
        if old is new or not old.uses:
            return
        if self.notes is not None:
            self.notes.append(f"replaced {_describe(old)} by {_describe(new)}")
        if new.name is None:
            new.name = old.name
            if new.constant is None:
                self.inference.adopt(new, old.type)
        self.edits += 1
        self.revisit(self.model.redirect(old, new))
        if old.producer is not None:
            self.model.remove_if_unused(old.producer)

    def set_input(self, node: Node, slot: int, value: Value) -> None:
        """Make one input of one node read another value, and drop what that frees."""
        old = node.inputs[slot]
        self.model.set_input(node, slot, value)
        if old.producer is not None:
            self.model.remove_if_unused(old.producer)

    def set_operator(self, node: Node, operator: Operator) -> None:
        """Give a node another operator with the same inputs and outputs."""
        node.op = operator

    def remove(self, node: Node) -> None:
        """Drop a node whose outputs nothing reads."""
        if node.alive and not any(value.uses for value in node.outputs):
            self.record(f"removed {node}" if self.notes is not None else "")
            self.model.remove_if_unused(node)

    def record(self, what: str) -> None:
        """Count a change that was made by other means."""
        self.edits += 1
        if self.notes is not None:
            self.notes.append(what)

    def finish(self) -> None:
        """Drop the new nodes that went unused, and hand names on from the nodes that they succeed."""
        built, self.built = self.built, []
        for node, _ in reversed(built):
            self.model.remove_if_unused(node)
        alive = [(node, origin) for node, origin in built if node.alive]
        for node, origin in (*alive, *[(node, self.anchor) for node, _ in alive[-1:]]):
            if origin is not None and not origin.alive and not node.label:
                node.label, origin.label = origin.label, b""
        self.revisit([node for node, _ in alive])

    def _values(self, operands: Sequence[Operand]) -> list[Value]:
        values = [self._value(operand) for operand in operands]
        while values and values[-1] is self.model.absent:
            values.pop()
        return values

    def _value(self, operand: Operand) -> Value:
        if operand is None:
            return self.model.absent
        if isinstance(operand, Value):
            return operand
        return self.constant(operand, np.int64 if isinstance(operand, Sequence) else None)

    def _add(self, operator: Operator, inputs: list[Value], origin: Node | None) -> list[Value]:
        if self.anchor is not None:
            graph, position = self.anchor.graph, self.anchor.position
        else:
            graph, position = (
                self.model.graph,
                max([v.producer.position for v in inputs if v.producer], default=0),
            )
        outputs = [Value(None) for _ in range(operator.output_count)]
        node = self.model.add(Node(operator, inputs, outputs, b"", graph, position))
        self.built.append((node, origin))
        self.inference.infer(node)
        return outputs


def _describe(value: Value) -> str:
    if value.constant is not None:
        return f"the constant {value.name!r}" if value.name else f"a constant {value.type}"
    if value.producer is None:
        return f"the input {value.name!r}"
    return str(value.producer) if value.name else f"a new {value.producer.op.proto.op_type}"
