"""One use of an operator on its way to another opset, and the registry of the steps that change it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper

from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.types import Array
from burnish.pipeline.passes.builder import Operand

STEP_OPSET = 21
"""Steps write their helper nodes as this opset defines them. Those nodes are converted in their turn."""
TO_THE_END = 2**63 - 1
"""An end of Slice beyond any size."""


class NotConvertibleError(Exception):
    """The message ends a sentence about the node."""


class Context(Protocol):
    """What a step needs of the converter."""

    target: int

    def emit(self, call: Call) -> list[Value]: ...
    def value(self, operand: Operand) -> Value | None: ...
    def static(self, value: Value) -> Array | None: ...
    def elem_type(self, value: Value) -> int: ...
    def container(self, value: Value) -> str | None: ...


@lru_cache(maxsize=4096)
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@lru_cache(maxsize=4096)
def defaults_of(op_type: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op_type, opset)
    defaults = {name: each.default_value for name, each in (schema.attributes if schema else {}).items()}
    return {name: attribute_value(default) for name, default in defaults.items() if default.type}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """As `Node.attribute` gives it."""
    value = helper.get_attribute_value(attribute)
    if attribute.type in (attribute.INTS, attribute.FLOATS):
        return tuple(value)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


@dataclass
class Call:
    context: Context
    op_type: str
    opset: int
    """The opset that it was written for."""
    inputs: list[Value | None]
    attributes: dict[str, Any]
    """Those that were given; `get` knows the defaults too."""
    used: list[bool] = field(default_factory=lambda: [True])
    """For each output, whether anything reads it."""
    named: Sequence[bool] = ()
    """For each output of a stored node, whether it was asked for at all."""

    def copy(self) -> Call:
        return replace(self, inputs=[*self.inputs], attributes={**self.attributes}, used=[*self.used])

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, defaults_of(self.op_type, self.opset).get(name, default))

    def pop(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        self.attributes.pop(name, None)
        return value

    def optional(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def __getitem__(self, slot: int) -> Value:
        if (value := self.optional(slot)) is None:
            raise NotConvertibleError(f"its input {slot} is missing")
        return value

    def __setitem__(self, slot: int, operand: Operand) -> None:
        self.inputs += [None] * (slot + 1 - len(self.inputs))
        self.inputs[slot] = self.context.value(operand)

    def static(self, slot: int) -> Array | None:
        """An input's elements, if it is given and they are known before the model runs."""
        value = self.optional(slot)
        return None if value is None else self.context.static(value)

    def take(self, slot: int, name: str) -> Array | None:
        """Remove an input that is an attribute in older opsets. None if it was left out."""
        if self.optional(slot) is None:
            return None
        if (array := self.static(slot)) is None:
            raise NotConvertibleError(f"its {name} must be constant there")
        self[slot] = None
        return array

    def rank(self, slot: int = 0) -> int:
        if (rank := self[slot].type.rank) is None:
            raise NotConvertibleError("that takes the rank of its input, which is unknown")
        return rank

    def size(self, axis: int, slot: int = 0) -> int | None:
        """An input's size along an axis, if that is fixed."""
        shape = self[slot].shape
        size = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else None

    def elem_type(self, slot: int = 0) -> int:
        if not (elem_type := self.context.elem_type(self[slot])):
            raise NotConvertibleError("that takes the element type of its input, which is unknown")
        return elem_type

    def dtype(self, slot: int = 0) -> np.dtype[Any]:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.elem_type(slot)))

    def like_input(self, elements: npt.ArrayLike) -> Array:
        """Elements in the first input's type."""
        return np.asarray(elements).astype(self.dtype())

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        """Add a helper node, written as in STEP_OPSET."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, output_count: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        values = [*map(self.context.value, inputs)]
        return self.context.emit(
            Call(self.context, op_type, STEP_OPSET, values, attributes, [True] * output_count)
        )

    def cast(self, value: Value, elem_type: int) -> Value:
        return value if value.type.elem_type == elem_type else self.op("Cast", value, to=elem_type)

    def size_along(self, axis: int, slot: int = 0) -> Operand:
        """An input's size along an axis, as a list of one."""
        size = self.size(axis, slot)
        return self.op("Gather", self.op("Shape", self[slot]), [axis]) if size is None else [size]


Result = Value | Sequence[Value] | None
Step = Callable[[Call], Result]
"""Changes a call in place, or returns the values that take the place of its outputs."""

RAISING: dict[tuple[str, int], Step] = {}
LOWERING: dict[tuple[str, int], Step] = {}


def _registrar(steps: dict[tuple[str, int], Step], opset: int, op_types: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        for op_type in op_types.split():
            assert (op_type, opset) not in steps
            steps[op_type, opset] = step
        return step

    return register


def up_to(opset: int, op_types: str) -> Callable[[Step], Step]:
    """Registers the step that takes these operators from the opset before this one to this one."""
    return _registrar(RAISING, opset, op_types)


def down_from(opset: int, op_types: str) -> Callable[[Step], Step]:
    """Registers the step that takes these operators from this opset to the one before."""
    return _registrar(LOWERING, opset, op_types)
