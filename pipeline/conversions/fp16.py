"""`--fp16`: computing in float16 behind an unchanged interface."""

from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from burnish.pipeline.conversions.half_constants import LARGEST, MASKED, to_half
from burnish.pipeline.conversions.half_plan import READS_ANY_TYPE, Plan
from burnish.pipeline.errors import ConversionError
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import signature
from burnish.pipeline.graph.types import FLOAT, FLOAT16, tensor_type

_WORTH_A_CAST_BYTES = 4096
"""A larger constant that is needed in both types is stored once."""
_NAMES_SHOWN = 3


def convert_to_fp16(model: Model) -> list[str]:
    """For a model whose types have been derived. Returns warnings."""
    if model.opset and signature("", "Cast", model.opset) is None:
        raise ConversionError(f"opset {model.opset} cannot be converted to float16; add --opset 13")
    plan = Plan(model)
    warnings = _warnings(model, plan)
    _Rewriter(model, plan).rewrite()
    return warnings


class _Rewriter:
    def __init__(self, model: Model, plan: Plan) -> None:
        self._model = model
        self._plan = plan
        self._masks = set(plan.masks)
        self._graphs = list(model.graph.walk())
        self._homes = {
            value: graph for graph in self._graphs for value in (*graph.inputs, *graph.sparse_weights)
        }
        self._needed_in_float32: set[Value] = set()
        self._twins: dict[Value, Value] = {}
        """For a value of one of the two types, the same in the other."""

    def rewrite(self) -> None:
        plan = self._plan
        reads = [
            (node, slot, value)
            for graph in self._graphs
            for node in (*graph.nodes(), graph.sink)
            for slot, value in enumerate(node.inputs)
            if value.type.elem_type == FLOAT
        ]
        self._needed_in_float32.update(
            value for node, slot, value in reads if not plan.wants_half(node, slot)
        )
        for node, slots in plan.half.items():
            for value in [node.outputs[slot] for slot in slots.outputs]:
                self._retype(node, value)
        for node, slot, value in reads:
            wanted = FLOAT16 if plan.wants_half(node, slot) else FLOAT
            if value.type.elem_type != wanted and (node.kind not in READS_ANY_TYPE or value.constant):
                self._model.set_input(node, slot, self._twin(value, wanted))
        self._drop_idle_casts()

    def _retype(self, node: Node, value: Value) -> None:
        value.type = tensor_type(FLOAT16, value.shape)
        operators = self._model.operators
        if node.kind == "Cast":
            node.op = operators.make("Cast", {"to": FLOAT16}, 1, 1)
        elif node.kind == "ConstantOfShape":
            fill = node.attribute("value")
            elements = np.zeros(1, np.float32) if fill is None else numpy_helper.to_array(fill)
            node.op = operators.make(
                node.kind, {"value": numpy_helper.from_array(to_half(elements, MASKED))}, 1, 1
            )

    def _twin(self, value: Value, elem_type: int) -> Value:
        if value not in self._twins:
            self._twins[value] = self._half_constant(value) or self._cast(value, elem_type)
        return self._twins[value]

    def _half_constant(self, value: Value) -> Value | None:
        if (array := value.array) is None:
            return None
        is_shared = value in self._needed_in_float32
        if is_shared and array.nbytes > _WORTH_A_CAST_BYTES and value not in self._masks:
            return None
        half = self._model.constants.of(to_half(array, MASKED if value in self._masks else -LARGEST))
        if half.name is None and not is_shared:
            half.name = value.name
        return half

    def _cast(self, value: Value, elem_type: int) -> Value:
        """A Cast goes beside the value's definition, so that it runs once even if a loop reads it."""
        source = value.produced_by("Cast")
        if source is not None and source.inputs[0].type.elem_type == elem_type == FLOAT16:
            return source.inputs[0]
        model, producer = self._model, value.producer
        graph = producer.graph if producer else self._homes.get(value, model.graph)
        result = Value(None)
        result.type = tensor_type(elem_type, value.shape)
        operator = model.operators.make("Cast", {"to": elem_type}, 1, 1)
        model.add(Node(operator, [value], [result], b"", graph, producer.position if producer else -1))
        return result

    def _drop_idle_casts(self) -> None:
        """The model's own Casts to and from float16 may now change nothing."""
        for node in [node for node in self._model.nodes if node.alive and node.kind == "Cast"]:
            if node.alive and node.inputs[0].type.elem_type == node.output.type.elem_type == FLOAT16:
                self._model.redirect(node.output, node.inputs[0])
            self._model.remove_if_unused(node)


def _warnings(model: Model, plan: Plan) -> list[str]:
    bounds = [value for value in plan.bounds if any(node in plan.half for node in value.readers())]
    defaults = [value for value in model.graph.defaults if value.uses and value.type.elem_type == FLOAT]
    findings = (
        (plan.masks, f"attention masks do not fit in float16 and were clamped to {MASKED:g}"),
        (bounds, f"bounds of Clip do not fit in float16 and were clamped to ±{LARGEST:g}"),
        (plan.kept, "constants do not fit in float16, so they and what depends on them stay in float32"),
        (defaults, "weights that callers may override stay in float32, unless you add --freeze-initializers"),
    )
    warnings = [f"{finding}: {_names(values)}" for values, finding in findings if values]
    if not plan.half:
        warnings.append("no node could be converted to float16")
    return warnings


def _names(values: Sequence[Value]) -> str:
    names = [
        repr(value.name) if value.name else f"a computed {value.type}" for value in values[:_NAMES_SHOWN]
    ]
    return ", ".join(names) + (f" and {len(values) - len(names):,} more" if len(values) > len(names) else "")
