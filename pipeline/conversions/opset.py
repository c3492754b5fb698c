"""`--opset`: moving a model to another version of the standard operator set."""

from collections.abc import Hashable

import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from burnish.pipeline.analysis.fallback import standalone_node
from burnish.pipeline.analysis.inference import Inference
from burnish.pipeline.conversions.adapter import (
    NotConvertibleError,
    Operand,
    adapt,
    carried_over,
    require_types,
)
from burnish.pipeline.conversions.opset_functions import opset_of
from burnish.pipeline.errors import ConversionError, OptionError
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import Operator, OperatorTable, standard_domain
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import ABSENT, DTYPES
from burnish.pipeline.passes.inlining import adopt_order, drop_dead_nodes, inline_functions

_MOST_ELEMENTS_SHOWN = 64
"""Inputs that were once attributes are this small; the converter sees only the types of larger ones."""
_RESHAPE_WITHOUT_ALLOWZERO = range(5, 14)
_CAST_WITHOUT_CAST_LIKE = range(6, 15)


def require_known_opset(target: int) -> None:
    if target > (newest := onnx.defs.onnx_opset_version()):
        raise OptionError(f"there is no opset {target}; the newest in onnx {onnx.__version__} is {newest}")


def convert_opset(model: Model, target: int) -> None:
    """For a model that no pass has touched."""
    if model.opset != target:
        if model.opset > onnx.defs.onnx_opset_version():
            raise ConversionError(f"onnx {onnx.__version__} does not know its opset, {model.opset}")
        drop_dead_nodes(model)
        if any(opset_of(function.header) not in (None, target) for function in model.functions):
            inline_functions(model)
            if function := next(iter(model.functions), None):
                raise ConversionError(
                    f"the function {function.header.name!r} cannot be converted to opset {target}"
                )
        _GraphConverter(model, target).convert()
    header = model.header
    standard = [entry for entry in header.opset_import if not standard_domain(entry.domain)]
    for entry in standard or [header.opset_import.add(domain="")]:
        entry.version = target
    needed = min(row[1] for row in helper.VERSION_TABLE if row[2] >= target)
    header.ir_version = max(header.ir_version, needed)


class _GraphConverter:
    def __init__(self, model: Model, target: int) -> None:
        self._model = model
        # Before IR version 3, a model named no opset and meant the first.
        self._source = model.opset or 1
        self._target = target
        self._inference = Inference(model)
        self._operators: dict[Hashable, Operator] = {}
        self._kept: dict[Operator, Operator | None] = {}
        self._adapted: dict[Hashable, GraphProto] = {}
        model.opsets[""] = target
        model.operators = OperatorTable(model.opsets)

    def convert(self) -> None:
        converted: list[Node] = []
        for node in [node for node in self._model.nodes if node.alive]:
            self._inference.infer(node)
            try:
                successors = self._successors(node)
            except NotConvertibleError as error:
                raise ConversionError(
                    f"{node} cannot be converted from opset {self._source} to {self._target}: {error}"
                ) from error
            for successor in successors:
                self._inference.infer(successor)
            converted += successors
        adopt_order(self._model, converted)

    def _successors(self, node: Node) -> list[Node]:
        if (older := _older_equivalent(node, self._target)) is not None:
            return self._splice(node, GraphProto(node=[older]))
        old = node.op
        if old not in self._kept:
            self._kept[old] = None
            if (proto := carried_over(old.proto, self._source, self._target)) is not None:
                self._kept[old] = self._model.operators.decode(
                    proto, len(node.inputs), old.output_count, old.subgraph_attributes
                )
        if (kept := self._kept[old]) is not None:
            if self._target < self._source and kept.signature and not kept.signature.schema.domain:
                require_types(kept.kind, [value.type.elem_type for value in node.inputs], self._target)
            node.op = kept
            return [node]
        inputs = [(value.type, value if _is_small_constant(value) else None) for value in node.inputs]
        key = (old, *inputs, *(value.name == "" for value in node.outputs))
        if key not in self._adapted:
            self._adapted[key] = self._adapt(node)
        return self._splice(node, self._adapted[key])

    def _adapt(self, node: Node) -> GraphProto:
        symbols: dict[Dim, str] = {}
        inputs = [
            _operand(f"x{slot}", value, symbols)
            for slot, value in enumerate(node.inputs)
            if value.type is not ABSENT
        ]
        outputs = [
            _declaration(f"y{slot}", value, symbols)
            for slot, value in enumerate(node.outputs)
            if value.name != ""
        ]
        return adapt(standalone_node(node), inputs, outputs, self._source, self._target)

    def _splice(self, node: Node, graph: GraphProto) -> list[Node]:
        model, outputs = self._model, node.outputs
        values = {"": model.absent, **{f"x{slot}": value for slot, value in enumerate(node.inputs)}}
        values |= {f"y{slot}": value for slot, value in enumerate(outputs)}
        for tensor in graph.initializer:
            if tensor.name not in values:
                values[tensor.name] = model.constants.of(numpy_helper.to_array(tensor))
        successors = []
        for proto in graph.node:
            if proto.op_type == "Constant":
                values[proto.output[0]] = model.constants.of(numpy_helper.to_array(proto.attribute[0].t))
                continue
            reads = [values[name] for name in proto.input]
            writes = [values.setdefault(name, Value(None)) if name else Value("") for name in proto.output]
            successor = Node(self._operator(proto), reads, writes, b"", node.graph, node.position)
            successors.append(model.add(successor))
        for value in outputs:
            if value.producer is node and value.uses:
                raise NotConvertibleError(f"it has no output like {value.name!r} there")
        heirs = [each for each in successors if each.op.proto.op_type == node.op.proto.op_type]
        (heirs or successors)[-1].label = node.label
        node.outputs = []
        model.remove_if_unused(node)
        return successors

    def _operator(self, proto: NodeProto) -> Operator:
        bare = NodeProto(op_type=proto.op_type, attribute=proto.attribute)
        key = (bare.SerializeToString(), len(proto.input), len(proto.output))
        if key not in self._operators:
            self._operators[key] = self._model.operators.decode(bare, len(proto.input), len(proto.output))
        return self._operators[key]


def _older_equivalent(node: Node, target: int) -> NodeProto | None:
    """PyTorch's exporter is fond of two forms that have a way back only if the types are known."""
    if node.kind == "CastLike" and target in _CAST_WITHOUT_CAST_LIKE:
        given, wanted = (value.type.elem_type for value in node.inputs)
        if given in DTYPES and wanted in DTYPES:
            return helper.make_node("Cast", ["x0"], ["y0"], to=wanted)
    if node.kind == "Reshape" and target in _RESHAPE_WITHOUT_ALLOWZERO and _needs_no_allowzero(node):
        return helper.make_node("Reshape", ["x0", "x1"], ["y0"])
    return None


def _needs_no_allowzero(reshape: Node) -> bool:
    """Whether it is set in vain: each size that may be 0 is the input's own, which is what 0 used to mean."""
    if not reshape.attribute("allowzero") or (wanted := reshape.inputs[1].type.elements) is None:
        return False
    own = dict(enumerate(reshape.inputs[0].shape or ()))
    return all(
        (isinstance(size, int) and size != 0) or size == own.get(axis) for axis, size in enumerate(wanted)
    )


def _is_small_constant(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= _MOST_ELEMENTS_SHOWN


def _operand(name: str, value: Value, symbols: dict[Dim, str]) -> Operand:
    known = value.type
    if value.constant is not None and _is_small_constant(value):
        return value.constant.proto(name)
    if known.numbers is not None and known.fixed_shape is not None and known.elem_type == TensorProto.INT64:
        return helper.make_tensor(name, known.elem_type, known.fixed_shape, known.numbers)
    return _declaration(name, value, symbols)


def _declaration(name: str, value: Value, symbols: dict[Dim, str]) -> ValueInfoProto:
    if not value.type.elem_type:
        return ValueInfoProto(name=name)
    shape = None
    if value.shape is not None:
        shape = [d if isinstance(d, int) else symbols.setdefault(d, f"d{len(symbols)}") for d in value.shape]
    return helper.make_tensor_value_info(name, value.type.elem_type, shape)
