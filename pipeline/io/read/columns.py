"""A graph or function as integer columns over the file's bytes, with no Python object per node."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, NodeProto

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.io.wire import spans, tags
from burnish.pipeline.io.wire.fields import DamagedError, Fields, Ints, Span, parse, scan, split_off, text
from burnish.pipeline.limits import MAX_SUBGRAPH_DEPTH

Mask = npt.NDArray[np.bool_]
Item = TypeVar("Item")

NO_NAME = 0
"""The id of the empty name, which marks an optional input or output that is left out."""
_GRAPH_TAGS = (tags.ATTRIBUTE_GRAPH, tags.ATTRIBUTE_GRAPHS)
_TENSOR_TAGS = (tags.ATTRIBUTE_TENSOR, tags.ATTRIBUTE_TENSORS)


@dataclass(frozen=True)
class StoredAttribute:
    """An attribute that holds graphs or tensors, which stay in the file."""

    head: AttributeProto
    graphs: list[Columns]
    tensors: list[Span]


@dataclass(frozen=True)
class StoredOperator:
    """A type, attributes and numbers of inputs and outputs that some nodes share."""

    proto: NodeProto
    """Without the attributes in `embedded`."""
    embedded: list[StoredAttribute]
    subgraphs: list[Columns]
    input_count: int
    output_count: int


@dataclass(frozen=True)
class Runs:
    """A list of ids for each node: those of node `i` are `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Ints
    offsets: Ints

    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def rows(self) -> Ints:
        """The node that each id belongs to."""
        return np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(self.lengths())

    def of(self, row: int) -> list[int]:
        return list(self.ids[self.offsets[row] : self.offsets[row + 1]].tolist())

    def split(self, items: list[Item], rows: Ints) -> Iterator[list[Item]]:
        """Cut a list that has an item for each id into the runs of these nodes."""
        return map(
            items.__getitem__, map(slice, self.offsets[rows].tolist(), self.offsets[rows + 1].tolist())
        )


class Columns:
    """One graph or function body. Nodes are numbered in file order, and values by their names."""

    def __init__(self, data: memoryview, span: Span, *, is_function: bool = False, depth: int = 0) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise BadInputError(
                f"subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit"
            )
        self.data = data
        self.is_function = is_function
        self.records = scan(data, np.array(span[:1], np.int32), np.array(span[1:], np.int32))
        """The graph's own fields."""
        self.is_node: Mask = self.records.tag == (tags.FUNCTION_NODE if is_function else tags.GRAPH_NODE)
        self.node_starts, self.node_ends = self.records.start[self.is_node], self.records.end[self.is_node]
        self.node_count = len(self.node_starts)

        fields = scan(data, self.node_starts, self.node_ends)
        _check_inner_messages(data, fields)
        is_input, is_output = fields.tag == tags.NODE_INPUT, fields.tag == tags.NODE_OUTPUT
        is_operator = (fields.tag == tags.NODE_OP_TYPE) | (fields.tag == tags.NODE_ATTRIBUTE)
        is_operator |= (fields.tag == tags.NODE_DOMAIN) | (fields.tag == tags.NODE_OVERLOAD)
        is_label = ~(is_input | is_output | is_operator)
        self._label_spans = fields.record_start[is_label], fields.end[is_label]
        self._label_offsets = self._offsets(fields, is_label)
        input_offsets, output_offsets = self._offsets(fields, is_input), self._offsets(fields, is_output)
        counts = input_offsets[1:] - input_offsets[:-1], output_offsets[1:] - output_offsets[:-1]
        self.operator_ids, self.operators = self._read_operators(fields, is_operator, *counts, depth)

        reads = fields.start[is_input], fields.end[is_input]
        writes = fields.start[is_output], fields.end[is_output]
        del fields
        inner = [subgraph for operator in self.operators for subgraph in operator.subgraphs]
        ids = self._number_names(
            [*self._declared_names(), writes, reads, *(subgraph.free_name_spans() for subgraph in inner)]
        )
        self.input_ids, self.output_ids, self.initializer_ids, self.sparse_ids = ids[:4]
        self.writes, self.reads = Runs(ids[4], output_offsets), Runs(ids[5], input_offsets)
        self.captured: dict[Columns, Ints] = dict(zip(inner, ids[6:], strict=True))
        """For each subgraph, what its `free_ids` are called here."""
        self.producers = np.full(len(self._name_starts), -1, np.int32)
        self.producers[self.writes.ids] = self.writes.rows()
        self.producers[NO_NAME] = -1
        self.free_ids = self._undefined_ids()
        """The values that must come from an outer graph."""

    def _offsets(self, fields: Fields, selected: Mask) -> Ints:
        return (
            fields.message[selected]
            .searchsorted(np.arange(self.node_count + 1, dtype=np.int32))
            .astype(np.int32)
        )

    def _read_operators(
        self, fields: Fields, selected: Mask, input_counts: Ints, output_counts: Ints, depth: int
    ) -> tuple[Ints, list[StoredOperator]]:
        record_starts, starts, ends = (
            fields.record_start[selected],
            fields.start[selected],
            fields.end[selected],
        )
        field_tags, offsets = fields.tag[selected], self._offsets(fields, selected)
        # Each node becomes a short word: its two counts, then an id for each of these fields.
        bounds = offsets + 2 * np.arange(self.node_count + 1, dtype=np.int32)
        words = np.empty(bounds[-1], np.int32)
        words[bounds[:-1]], words[bounds[:-1] + 1] = input_counts, output_counts
        places = np.arange(2, len(starts) + 2, dtype=np.int32) + 2 * fields.message[selected]
        words[places] = spans.number(self.data, record_starts, ends)[0]
        if words.nbytes >= 2**31:
            raise BadInputError(f"the graph has {self.node_count:,} nodes, which is past the limit")
        ids, first_rows = spans.number(memoryview(words.tobytes()), bounds[:-1] * 4, bounds[1:] * 4)

        operators = []
        for row in first_rows.tolist():
            plain, embedded = [], []
            for index in range(offsets[row], offsets[row + 1]):
                end = int(ends[index])
                is_attribute = field_tags[index] == tags.NODE_ATTRIBUTE
                if is_attribute and (attribute := self._read_embedded((int(starts[index]), end), depth)):
                    embedded.append(attribute)
                else:
                    plain.append(self.data[record_starts[index] : end])
            proto = parse(NodeProto, b"".join(plain))
            for name in (proto.op_type, proto.domain, proto.overload, *(a.name for a in proto.attribute)):
                text(name)
            _check_graph_attributes(proto, embedded)
            subgraphs = [subgraph for attribute in embedded for subgraph in attribute.graphs]
            counts = int(input_counts[row]), int(output_counts[row])
            operators.append(StoredOperator(proto, embedded, subgraphs, *counts))
        return ids, operators

    def _read_embedded(self, span: Span, depth: int) -> StoredAttribute | None:
        head, taken = split_off(self.data, span, *_GRAPH_TAGS, *_TENSOR_TAGS)
        if not taken:
            return None
        proto = parse(AttributeProto, head)
        kinds = {
            tags.ATTRIBUTE_GRAPH: AttributeProto.GRAPH,
            tags.ATTRIBUTE_GRAPHS: AttributeProto.GRAPHS,
            tags.ATTRIBUTE_TENSOR: AttributeProto.TENSOR,
            tags.ATTRIBUTE_TENSORS: AttributeProto.TENSORS,
        }
        proto.type = proto.type or kinds[taken[0][0]]
        is_single = proto.type in (AttributeProto.GRAPH, AttributeProto.TENSOR)
        if any(kinds[tag] != proto.type for tag, _ in taken) or (is_single and len(taken) > 1):
            raise DamagedError(f"attribute {proto.name!r} does not hold what its type says")
        graphs = [Columns(self.data, inner, depth=depth + 1) for tag, inner in taken if tag in _GRAPH_TAGS]
        return StoredAttribute(proto, graphs, [inner for tag, inner in taken if tag in _TENSOR_TAGS])

    def payloads(self, tag: int) -> tuple[Ints, Ints]:
        """The spans of the graph's own fields of one kind."""
        selected = self.records.tag == tag
        return self.records.start[selected], self.records.end[selected]

    @cached_property
    def _weight_fields(self) -> Fields:
        return scan(self.data, *self.payloads(tags.GRAPH_INITIALIZER))

    def weights_with(self, tag: int) -> Iterator[Span]:
        """The initializers that have this field."""
        starts, ends = self.payloads(tags.GRAPH_INITIALIZER)
        found = self._weight_fields.message[self._weight_fields.tag == tag]
        return zip(starts[found].tolist(), ends[found].tolist(), strict=True)

    def _declared_names(self) -> list[tuple[Ints, Ints]]:
        """The spans of the names of the inputs, outputs, initializers and sparse initializers."""
        if self.is_function:
            nothing = np.empty(0, np.int32), np.empty(0, np.int32)
            return [self.payloads(tags.FUNCTION_INPUT), self.payloads(tags.FUNCTION_OUTPUT), nothing, nothing]
        sparse_values = inner_spans(
            self.data, self.payloads(tags.GRAPH_SPARSE_INITIALIZER), tags.SPARSE_VALUES
        )
        return [
            inner_spans(self.data, self.payloads(tags.GRAPH_INPUT), tags.VALUE_INFO_NAME),
            inner_spans(self.data, self.payloads(tags.GRAPH_OUTPUT), tags.VALUE_INFO_NAME),
            _spans_of(self._weight_fields, tags.TENSOR_NAME, len(self.payloads(tags.GRAPH_INITIALIZER)[0])),
            inner_spans(self.data, sparse_values, tags.TENSOR_NAME),
        ]

    def _number_names(self, groups: list[tuple[Ints, Ints]]) -> list[Ints]:
        empty_name = np.zeros(1, np.int32)
        starts = np.concatenate([empty_name, *(starts for starts, _ in groups)])
        ends = np.concatenate([empty_name, *(ends for _, ends in groups)])
        ids, firsts = spans.number(self.data, starts, ends)
        self._name_starts, self._name_ends = starts[firsts], ends[firsts]
        bounds = (spans.offsets([len(starts) for starts, _ in groups]) + 1).tolist()
        return [ids[start:end] for start, end in itertools.pairwise(bounds)]

    def _undefined_ids(self) -> Ints:
        declared = np.concatenate([self.input_ids, self.output_ids, self.initializer_ids, self.sparse_ids])
        if (declared == NO_NAME).any():
            raise BadInputError("an input, output or initializer of a graph has no name")
        count = len(self.producers)
        weights = np.bincount(np.concatenate([self.initializer_ids, self.sparse_ids]), minlength=count)
        # An input may have an initializer, its default.
        definitions = np.maximum(weights, np.bincount(self.input_ids, minlength=count))
        definitions += np.bincount(self.writes.ids, minlength=count)
        definitions[NO_NAME] = 1
        if definitions.max() > 1:
            raise BadInputError(
                f"the value {self.name(int(definitions.argmax()))!r} is defined more than once"
            )
        return np.flatnonzero(definitions == 0).astype(np.int32)

    def free_name_spans(self) -> tuple[Ints, Ints]:
        return self._name_starts[self.free_ids], self._name_ends[self.free_ids]

    def name(self, value_id: int) -> str:
        return text(self.data[self._name_starts[value_id] : self._name_ends[value_id]])

    def names(self) -> list[str]:
        return spans.texts(self.data, self._name_starts, self._name_ends)

    def labels(self, rows: Ints) -> list[bytes]:
        """These nodes' encoded names, doc strings, metadata and unknown fields."""
        starts, ends = self._label_spans
        bounds = spans.offsets(ends - starts)[self._label_offsets]
        return spans.slices(spans.join(self.data, starts, ends), bounds[rows], bounds[rows + 1])

    def describe_node(self, row: int) -> str:
        """A node's type and its name, or else that of its first output."""
        _, names = split_off(
            self.data, (int(self.node_starts[row]), int(self.node_ends[row])), tags.NODE_NAME
        )
        name = text(self.data[slice(*names[-1][1])]) if names else ""
        name = name or next((self.name(value_id) for value_id in self.writes.of(row) if value_id), "")
        return f"{self.operators[self.operator_ids[row]].proto.op_type} {name!r}"

    def header(self, *without: int) -> bytes:
        """The graph's own fields, less its nodes and those with these tags."""
        kept = ~self.is_node
        for tag in without:
            kept &= self.records.tag != tag
        return spans.join(self.data, self.records.record_start[kept], self.records.end[kept])

    def uses(self) -> tuple[Ints, Ints]:
        """Every value that is read and the node that reads it, itself or in one of its subgraphs."""
        values, rows = [self.reads.ids], [self.reads.rows()]
        if self.captured:
            has_subgraphs = np.array([bool(operator.subgraphs) for operator in self.operators])
            for row in np.flatnonzero(has_subgraphs[self.operator_ids]).tolist():
                for subgraph in self.operators[self.operator_ids[row]].subgraphs:
                    values.append(self.captured[subgraph])
                    rows.append(np.full(len(values[-1]), row, np.int32))
        return np.concatenate(values), np.concatenate(rows)

    def walk(self) -> Iterator[Columns]:
        """This graph and each distinct graph within it."""
        yield self
        for subgraph in self.captured:
            yield from subgraph.walk()


def _check_inner_messages(data: memoryview, fields: Fields) -> None:
    """Nothing reads a node's metadata, but damage in it would make the result unreadable."""
    if fields.tag.max(initial=0) < tags.NODE_METADATA:
        return
    is_metadata, is_devices = fields.tag == tags.NODE_METADATA, fields.tag == tags.NODE_DEVICES
    scan(data, fields.start[is_metadata], fields.end[is_metadata])
    for record in spans.slices(data, fields.record_start[is_devices], fields.end[is_devices]):
        parse(NodeProto, record)


def _check_graph_attributes(proto: NodeProto, embedded: list[StoredAttribute]) -> None:
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
            raise DamagedError(f"attribute {attribute.name!r} of {proto.op_type} holds no graph")
    names = [attribute.head.name for attribute in embedded]
    if len(set(names)) < len(names):
        raise DamagedError(f"a node of type {proto.op_type} has two attributes of one name")


def inner_spans(data: memoryview, messages: tuple[Ints, Ints], tag: int) -> tuple[Ints, Ints]:
    """The payload of one field of each message; empty where the field is missing."""
    return _spans_of(scan(data, *messages), tag, len(messages[0]))


def _spans_of(fields: Fields, tag: int, message_count: int) -> tuple[Ints, Ints]:
    if not message_count:
        return fields.start, fields.end
    starts, ends = np.zeros((2, message_count), np.int32)
    selected = fields.tag == tag
    owners = fields.message[selected]
    starts[owners], ends[owners] = fields.start[selected], fields.end[selected]
    return starts, ends
