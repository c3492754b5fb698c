"""The parts of a model being built. They hold one another, not names, so a rename reaches every use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from onnx import AttributeProto, GraphProto, NodeProto, helper


class _Named:
    _name: str

    @property
    def name(self) -> str:
        return self._name


@dataclass(eq=False, repr=False)
class BuiltValue(_Named):
    """An input, a constant or a node's output."""

    _name: str
    _graph: object

    def __repr__(self) -> str:
        return f"<value {self.name!r}>"


class Subgraph(Protocol):
    def _graph_proto(self) -> GraphProto: ...


@dataclass(eq=False, repr=False)
class BuiltNode(_Named):
    """A node. One with a single output can stand for that output."""

    _name: str
    op_type: str
    domain: str
    inputs: tuple[BuiltValue | None, ...]
    outputs: tuple[BuiltValue, ...]
    _attributes: dict[str, AttributeProto | Subgraph]

    @property
    def output(self) -> BuiltValue:
        if len(self.outputs) != 1:
            raise ValueError(f"the node {self.name!r} has {len(self.outputs)} outputs; pick one of `outputs`")
        return self.outputs[0]

    def _proto(self) -> NodeProto:
        reads = [value.name if value else "" for value in self.inputs]
        writes = [value.name for value in self.outputs]
        proto = helper.make_node(self.op_type, reads, writes, self.name, domain=self.domain or None)
        for name, given in self._attributes.items():
            if not isinstance(given, AttributeProto):
                given = helper.make_attribute(name, given._graph_proto())
            proto.attribute.append(given)
        return proto

    def __repr__(self) -> str:
        return f"<{self.op_type} node {self.name!r}>"


Part = TypeVar("Part", BuiltValue, BuiltNode)


@dataclass
class Names(Generic[Part]):
    """The names of all the values, or all the nodes, of a model and its subgraphs."""

    noun: str
    parts: dict[str, Part] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)
    """Names within subgraphs that came ready-made."""
    _counts: dict[str, int] = field(default_factory=dict)

    def require_free(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a {self.noun}'s name must be a string that is not empty, not {name!r}")
        if name in self.parts or name in self.reserved:
            raise ValueError(f"there already is a {self.noun} named {name!r}")
        return name

    def choose(self, name: str | None, hint: str) -> str:
        while name is None:
            self._counts[hint] = self._counts.get(hint, -1) + 1
            name = f"{hint}_{self._counts[hint]}"
            name = None if name in self.parts or name in self.reserved else name
        return self.require_free(name)

    def add(self, part: Part) -> Part:
        self.parts[part.name] = part
        return part

    def find(self, given: Part | str) -> Part:
        name = given if isinstance(given, str) else given.name
        found = self.parts.get(name)
        if found is None or not (isinstance(given, str) or found is given):
            raise ValueError(f"this model has no such {self.noun}: {name!r}")
        return found

    def rename(self, part: Part, name: str) -> None:
        if name != part.name:
            self.parts[self.require_free(name)] = self.parts.pop(part.name)
            part._name = name


class ReadyMadeSubgraph:
    """A GraphProto given as an attribute, with the outer values that it reads looked up."""

    def __init__(self, graph: GraphProto, find: Callable[[str], BuiltValue]) -> None:
        self._graph = GraphProto.FromString(graph.SerializeToString())
        self.own_names: set[str] = set()
        read: set[str] = set()
        for inner in _graphs_within(graph):
            self.own_names.update(port.name for port in inner.input)
            self.own_names.update(tensor.name for tensor in inner.initializer)
            self.own_names.update(sparse.values.name for sparse in inner.sparse_initializer)
            self.own_names.update(name for node in inner.node for name in node.output if name)
            read.update(name for node in inner.node for name in node.input if name)
        self._outer = {name: find(name) for name in sorted(read - self.own_names)}

    def _graph_proto(self) -> GraphProto:
        graph = GraphProto.FromString(self._graph.SerializeToString())
        for inner in _graphs_within(graph):
            for node in inner.node:
                node.input[:] = [
                    self._outer[name].name if name in self._outer else name for name in node.input
                ]
        return graph


def _graphs_within(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs_within(inner)
