"""Turning stored columns into values and nodes that passes can rewrite."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorShapeProto, TypeProto

from burnish import kernels
from burnish.pipeline.errors import ConversionError
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import SINK, Graph, Node, Value
from burnish.pipeline.graph.operator import Operator
from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.graph.types import UNKNOWN, TensorType, tensor_type
from burnish.pipeline.io.read.columns import NO_NAME, Columns, Mask, StoredOperator, inner_spans
from burnish.pipeline.io.read.functions import Function
from burnish.pipeline.io.read.ordering import sort_columns
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.read.tensors import constant_attribute, read_tensor
from burnish.pipeline.io.wire import spans, tags
from burnish.pipeline.io.wire.fields import Ints, parse, text
from burnish.pipeline.options import Device
from burnish.pipeline.spelling import suggestion

_PLACEHOLDER_NAMES = frozenset({"", "?", "-1", "*", "None", "none", "null", "unk", "unknown"})

Bindings = Mapping[str, AttributeProto]


@dataclass(frozen=True)
class _Schedule:
    """A stored graph's nodes in a valid order, and which of them an output needs."""

    sort: kernels.Toposort
    rows: Ints
    is_needed: Mask


class Loader:
    """Loads one stored model, and later the body of each call that is inlined into it."""

    def __init__(self, stored: StoredModel, device: Device = "cpu", outputs: Sequence[str] = ()) -> None:
        self._stored = stored
        self._device = device
        self._schedules: dict[Columns, _Schedule] = {}
        self._positions: Iterator[int] = itertools.count()
        self._bindings: Bindings | None = None
        header = ModelProto()
        header.CopyFrom(stored.header)
        self.model = Model(header, stored.functions.copy(), stored.total_bytes)
        self.model.inline = self.inline
        for function in stored.functions:
            for columns in function.body.walk():
                self._schedule(columns, columns.output_ids)
        self.model.graph = self._load_graph(stored.graph, None, [], outputs)

    @property
    def sort(self) -> kernels.Toposort:
        """The level sort of the main graph."""
        return self._schedules[self._stored.graph].sort

    def inline(self, function: Function, call: Node) -> list[Value]:
        """Add a function's body to the graph of a call, and return its outputs."""
        given = {attribute.name: attribute for attribute in call.op.proto.attribute}
        self._bindings = {default.name: default for default in function.header.attribute_proto} | given
        self._positions = itertools.repeat(call.position)
        body = function.body
        values = self._new_values(body)
        arguments = itertools.chain(call.inputs, itertools.repeat(self.model.absent))
        for value_id, argument in zip(body.input_ids.tolist(), arguments, strict=False):
            values[value_id] = argument
        self._load_nodes(body, call.graph, values, self._schedule(body, body.output_ids))
        return [values[value_id] for value_id in body.output_ids.tolist()]

    def _new_values(self, columns: Columns) -> list[Value]:
        values = [*map(Value, columns.names())]
        values[NO_NAME] = self.model.absent
        return values

    def _schedule(self, columns: Columns, targets: Ints) -> _Schedule:
        if columns not in self._schedules:
            device = self._device if columns is self._stored.graph else "cpu"
            edges, sort = sort_columns(columns, device)
            producers = columns.producers[targets]
            # A node with no outputs is there for some effect of its own.
            roots = np.concatenate([producers[producers >= 0], np.flatnonzero(columns.writes.lengths() == 0)])
            is_needed = edges.needed_by(roots, device)
            self._schedules[columns] = _Schedule(sort, edges.arrange("keep", sort.levels), is_needed)
        return self._schedules[columns]

    def _load_graph(
        self, columns: Columns, parent: Graph | None, outer: list[Value], outputs: Sequence[str] = ()
    ) -> Graph:
        graph = Graph(
            parse(GraphProto, columns.header(tags.GRAPH_INITIALIZER, tags.GRAPH_VALUE_INFO)), parent
        )
        values = self._new_values(columns)
        for value_id, value in zip(columns.free_ids.tolist(), outer, strict=True):
            values[value_id] = value
        graph.inputs = [values[value_id] for value_id in columns.input_ids.tolist()]
        graph.sparse_weights = [values[value_id] for value_id in columns.sparse_ids.tolist()]
        for value, declared in zip(graph.inputs, graph.header.input, strict=True):
            # A loop's state may change its shape from turn to turn, whatever the body declares.
            value.type = declared_type(declared.type, with_shape=parent is None)
        self._load_initializers(columns, graph, values)
        annotations = columns.payloads(tags.GRAPH_VALUE_INFO)
        annotated = spans.texts(columns.data, *inner_spans(columns.data, annotations, tags.VALUE_INFO_NAME))
        graph.value_info = dict(zip(annotated, spans.slices(columns.data, *annotations), strict=True))

        targets = self._choose_outputs(columns, graph, values, outputs)
        self._load_nodes(columns, graph, values, self._schedule(columns, targets))
        results = [values[value_id] for value_id in targets.tolist()]
        graph.sink = Node(SINK, results, [], b"", graph, next(self._positions))
        for value_id in columns.initializer_ids.tolist():
            if values[value_id].constant is not None and not values[value_id].uses:
                self.model.unread_weights.append(values[value_id])
        return graph

    def _load_initializers(self, columns: Columns, graph: Graph, values: list[Value]) -> None:
        starts, ends = columns.payloads(tags.GRAPH_INITIALIZER)
        inputs = set(graph.inputs)
        # Before IR version 4 every weight had to be listed as an input, and none could be overridden.
        lists_weights = self.model.header.ir_version < 4
        for value_id, start, end in zip(
            columns.initializer_ids.tolist(), starts.tolist(), ends.tolist(), strict=True
        ):
            value, tensor = values[value_id], read_tensor(columns.data, (start, end), self._stored.side_files)
            if value in inputs and not lists_weights:
                graph.defaults[value] = tensor
            else:
                self.model.constants.add(value, tensor)
        if lists_weights:
            graph.keep_inputs([value.constant is None for value in graph.inputs])

    @staticmethod
    def _choose_outputs(columns: Columns, graph: Graph, values: list[Value], outputs: Sequence[str]) -> Ints:
        """Name the graph's outputs, and the values that its annotations mention; return their ids."""
        header = graph.header
        graph.output_names = [text(output.name) for output in header.output]
        if not outputs and not header.quantization_annotation:
            return columns.output_ids
        ids = {value.name: value_id for value_id, value in enumerate(values) if value.name}
        if outputs:
            declared = {output.name: output.SerializeToString() for output in header.output}
            header.ClearField("output")
            header.ClearField("quantization_annotation")
            graph.output_names = list(dict.fromkeys(outputs))
            for name in graph.output_names:
                if name not in ids:
                    raise ConversionError(f"the graph has no value {name!r}{suggestion(name, ids)}")
                header.output.add(name=name).MergeFromString(declared.get(name, b""))
        for annotation in header.quantization_annotation:
            mentioned = (
                annotation.tensor_name,
                *(entry.value for entry in annotation.quant_parameter_tensor_names),
            )
            graph.output_names += [name for name in mentioned if name in ids]
        return np.array([ids[name] for name in graph.output_names], np.int32)

    def _load_nodes(self, columns: Columns, graph: Graph, values: list[Value], schedule: _Schedule) -> None:
        operators = [self._decode(operator) for operator in columns.operators]
        is_constant = self._load_constant_nodes(columns, operators, values)
        rows = schedule.rows[~is_constant[schedule.rows]]
        reads = [*map(values.__getitem__, columns.reads.ids.tolist())]
        writes = [values[each] if each != NO_NAME else Value("") for each in columns.writes.ids.tolist()]
        parts = zip(
            columns.operator_ids[rows].tolist(),
            columns.reads.split(reads, rows),
            columns.writes.split(writes, rows),
            columns.labels(rows),
            strict=True,
        )
        nodes, everything, positions = [], self.model.nodes, self._positions
        for operator_id, inputs, outputs, label in parts:
            operator: Operator = operators[operator_id]
            node = Node(operator, inputs, outputs, label, graph, next(positions))
            if operator.subgraph_attributes:
                self._load_subgraphs(columns, columns.operators[operator_id], node, values)
                node.position = next(positions)
            nodes.append(node)
            everything.append(node)
        graph.members += nodes
        self.model.unreached += itertools.compress(nodes, (~schedule.is_needed[rows]).tolist())

    def _load_constant_nodes(
        self, columns: Columns, operators: list[Operator | Tensor], values: list[Value]
    ) -> Mask:
        """Make constants of the values that Constant nodes write, and say which nodes those are."""
        tensors = {index: each for index, each in enumerate(operators) if isinstance(each, Tensor)}
        is_constant = np.array([index in tensors for index in range(len(operators))], np.bool_)[
            columns.operator_ids
        ]
        rows = np.flatnonzero(is_constant)
        written = columns.writes.ids[columns.writes.offsets[rows]]
        constants: dict[int, Value] = {}
        for operator_id, value_id in zip(columns.operator_ids[rows].tolist(), written.tolist(), strict=True):
            if value_id != NO_NAME:
                if operator_id not in constants:
                    constants[operator_id] = self.model.constants.add(values[value_id], tensors[operator_id])
                values[value_id] = constants[operator_id]
        return is_constant

    def _load_subgraphs(
        self, columns: Columns, operator: StoredOperator, node: Node, values: list[Value]
    ) -> None:
        node.subgraphs = tuple(
            self._load_graph(
                inner, node.graph, [values[value_id] for value_id in columns.captured[inner].tolist()]
            )
            for inner in operator.subgraphs
        )
        for subgraph in node.subgraphs:
            subgraph.owner = node

    def _decode(self, stored: StoredOperator) -> Operator | Tensor:
        """A stored operator, or the tensor of a Constant."""
        proto = stored.proto if self._bindings is None else _bind(stored.proto, self._bindings)
        data, side_files = self._stored.data, self._stored.side_files
        is_constant = (
            proto.op_type == "Constant"
            and not proto.domain
            and (stored.input_count, stored.output_count) == (0, 1)
        )
        if (
            is_constant
            and not proto.attribute
            and [a.head.type for a in stored.embedded] == [AttributeProto.TENSOR]
        ):
            return read_tensor(data, stored.embedded[0].tensors[0], side_files)
        subgraph_attributes = tuple((a.head, len(a.graphs)) for a in stored.embedded if a.graphs)
        for embedded in (a for a in stored.embedded if a.tensors):
            proto = parse(NodeProto, proto.SerializeToString())
            attribute = proto.attribute.add()
            attribute.CopyFrom(embedded.head)
            for span in embedded.tensors:
                slot = attribute.t if attribute.type == AttributeProto.TENSOR else attribute.tensors.add()
                tensor = read_tensor(data, span, side_files)
                slot.CopyFrom(tensor.proto(text(tensor.header.name) if tensor.header else ""))
        operator = self.model.operators.decode(
            proto, stored.input_count, stored.output_count, subgraph_attributes
        )
        if operator.kind == "Constant" and len(proto.attribute) == 1:
            return constant_attribute(proto.attribute[0], side_files) or operator
        return operator


def _bind(proto: NodeProto, bindings: Bindings) -> NodeProto:
    """An operator in a function, with the call's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    bound = NodeProto()
    bound.CopyFrom(proto)
    bound.ClearField("attribute")
    for attribute in proto.attribute:
        source = bindings.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def declared_type(declared: TypeProto, *, with_shape: bool = True) -> TensorType:
    if not declared.HasField("tensor_type"):
        return UNKNOWN
    tensor = declared.tensor_type
    if not with_shape or not tensor.HasField("shape"):
        return tensor_type(tensor.elem_type)
    shape: list[sizes.Dim] = []
    for dim in tensor.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            shape.append(sizes.named(name) if (name := size_name(dim)) else sizes.unknown_size())
    return tensor_type(tensor.elem_type, shape)


def size_name(dim: TensorShapeProto.Dimension) -> str:
    """Empty for a fixed size, and for a name that only says that the size is unknown."""
    name = text(dim.dim_param)
    return "" if name.strip() in _PLACEHOLDER_NAMES else name
