"""Settling every value's name before a model is written."""

from collections.abc import Iterable

from onnx import NodeProto, helper

from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Graph, Node, Value
from burnish.pipeline.graph.operator import Operator

_IDENTITY = Operator(NodeProto(op_type="Identity"), 0, 1, 1)
_SMALL_CONSTANT_BYTES = 1024


class _Names:
    """Names that are unique across all of a model's graphs, so that none can hide another."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken: set[str] = set()
        self._reserved = set(reserved)
        self._counts: dict[str, int] = {}
        self.settled: set[Value] = set()

    def unique(self, name: str | None, hint: str = "value") -> str:
        base = name or hint
        while name is None or name in self._taken:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
            if name in self._reserved:
                name = None
        self._taken.add(name)
        return name

    def settle(self, value: Value, name: str | None, hint: str = "value") -> None:
        if value not in self.settled:
            self.settled.add(value)
            value.name = self.unique(name, hint)

    def settle_outputs(self, nodes: list[Node]) -> None:
        taken, settled = self._taken, self.settled
        for node in nodes:
            for value in node.outputs:
                name = value.name
                if name is not None and name not in taken:
                    if name and value not in settled:
                        taken.add(name)
                elif value not in settled:
                    value.name = self.unique(name, node.op.proto.op_type.lower())


def settle_names(model: Model, graphs: list[Graph]) -> None:
    """Give each output its declared name, through an Identity if need be, and all else a unique one."""
    # A new name that a dead value once had would pick up that value's annotation.
    names = _Names(name for graph in graphs for name in graph.value_info)
    for graph in graphs:
        for value, declared in zip(graph.inputs, graph.header.input, strict=True):
            names.settle(value, value.name)
            declared.name = value.name or ""
        for value, sparse in zip(graph.sparse_weights, graph.header.sparse_initializer, strict=True):
            names.settle(value, value.name)
            sparse.values.name = value.name or ""
        _settle_graph_outputs(model, graph, names)
        names.settle_outputs(graph.nodes())
    kept = set(model.unread_weights)
    for value in model.constants.values:
        if value.uses or value in kept:
            names.settle(value, value.name, "constant")


def _settle_graph_outputs(model: Model, graph: Graph, names: _Names) -> None:
    sink = graph.sink
    inputs = {*graph.inputs, *graph.sparse_weights}
    # A value that already has an output's name keeps it, whatever other outputs it also is.
    slots = sorted(
        range(len(sink.inputs)), key=lambda slot: sink.inputs[slot].name != graph.output_names[slot]
    )
    carriers: dict[str, Value] = {}
    for slot in slots:
        value, name = sink.inputs[slot], graph.output_names[slot]
        if name not in carriers:
            if value.producer is not None:
                can_carry = value.producer.graph is graph and value not in names.settled
            elif value.constant is not None:
                can_carry = graph.parent is None and value not in names.settled
            else:
                can_carry = value in inputs and value.name == name
            if not can_carry:
                value = _copy_of(value, model, graph)
            names.settle(value, name)
            carriers[name] = value
        if sink.inputs[slot] is not carriers[name]:
            model.set_input(sink, slot, carriers[name])
    for declared, value in zip(graph.header.output, sink.inputs, strict=False):
        declared.name = value.name or ""


def _copy_of(value: Value, model: Model, graph: Graph) -> Value:
    operator, inputs = _IDENTITY, [value]
    # Before opset 9 a Constant can hold only floats.
    if value.constant is not None and value.constant.nbytes <= _SMALL_CONSTANT_BYTES and model.opset >= 9:
        proto = helper.make_node("Constant", [], [], value=value.constant.proto())
        operator, inputs = Operator(proto, model.opset, 0, 1), []
    copy = Value(None)
    copy.type = value.type
    model.add(Node(operator, inputs, [copy], b"", graph, graph.sink.position))
    return copy
