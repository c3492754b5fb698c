"""`--opset` for local functions, whose bodies are converted without knowing their callers' types."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping, MutableSequence
from pathlib import Path

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, ValueInfoProto, helper

from burnish.pipeline.conversions.adapter import NotConvertibleError, Operand, adapt, carried_over
from burnish.pipeline.graph.operator import standard_domain
from burnish.pipeline.io.read.external import map_file
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.fields import parse, walk
from burnish.pipeline.io.wire.pieces import Piece, nested, stream
from burnish.pipeline.io.write.reorder import Reorderer

# Values for attributes that the caller supplies. Unlike defaults, they make an adapter show its work.
_STAND_INS: dict[int, object] = {AttributeProto.INT: 1, AttributeProto.INTS: [1], AttributeProto.FLOAT: 0.5}


def opset_of(function: FunctionProto) -> int | None:
    return next((entry.version for entry in function.opset_import if not standard_domain(entry.domain)), None)


def with_converted_functions(stored: StoredModel, target: int, folder: Path) -> StoredModel:
    """The model with all its functions in this opset; as it is if one of them has to be inlined first."""
    if all(opset_of(function.header) in (None, target) for function in stored.functions):
        return stored
    reorderer = Reorderer("keep", "cpu", None)
    pieces: list[Piece] = [
        stored.data[slice(*record)]
        for tag, record, _ in walk(stored.data, (0, len(stored.data)))
        if tag != tags.MODEL_FUNCTION
    ]
    for function in stored.functions:
        proto = parse(FunctionProto, b"".join(stream(reorderer.encode(function.body))))
        names = {name for columns in function.body.walk() for name in columns.names()}
        try:
            _FunctionConverter(proto, target, names).convert()
        except NotConvertibleError:
            return stored
        pieces += nested(tags.MODEL_FUNCTION, [proto.SerializeToString()])
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.writelines(stream(pieces))
        file.flush()
        # Under the source's path, since that is where its side files are.
        return StoredModel(map_file(Path(file.name)), stored.path)


class _FunctionConverter:
    def __init__(self, function: FunctionProto, target: int, taken: set[str]) -> None:
        self._function = function
        self._source = opset_of(function) or target
        self._target = target
        candidates = (f"value_{number}" for number in itertools.count())
        self._new_names = (name for name in candidates if name not in taken)

    def convert(self) -> None:
        self._convert_nodes(self._function.node, {})
        for entry in self._function.opset_import:
            if not standard_domain(entry.domain):
                entry.version = self._target

    def _convert_nodes(self, nodes: MutableSequence[NodeProto], outer: Mapping[str, TensorProto]) -> None:
        constants, converted = dict(outer), []
        for node in nodes:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.HasField("t") and not attribute.t.external_data:
                    constants[node.output[0]] = attribute.t
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    own = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
                    self._convert_nodes(
                        graph.node, {name: constants[name] for name in constants.keys() - own}
                    )
            converted += [each.SerializeToString() for each in self._successors(node, constants)]
        del nodes[:]
        nodes.extend(map(NodeProto.FromString, converted))

    def _successors(self, node: NodeProto, constants: Mapping[str, TensorProto]) -> Iterator[NodeProto]:
        if (kept := carried_over(node, self._source, self._target)) is not None:
            yield kept
            return
        probe = _with_stand_ins(node)
        inputs = [_operand(name, constants) for name in dict.fromkeys(filter(None, node.input))]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        graph = adapt(probe, inputs, outputs, self._source, self._target)
        if [*map(_essence, graph.node)] == [_essence(probe)]:
            yield node
            return
        if probe != node:
            raise NotConvertibleError("its conversion depends on the caller's attributes")
        names = {name: name for name in ("", *node.input, *node.output)}
        added = [
            helper.make_node("Constant", [], [tensor.name], value=tensor)
            for tensor in graph.initializer
            if tensor.name not in names
        ]
        for made in (*added, *graph.node):
            successor = NodeProto.FromString(made.SerializeToString())
            names.update({name: next(self._new_names) for name in made.output if name not in names})
            successor.input[:] = map(names.__getitem__, made.input)
            successor.output[:] = map(names.__getitem__, made.output)
            yield successor


def _operand(name: str, constants: Mapping[str, TensorProto]) -> Operand:
    if name not in constants:
        return ValueInfoProto(name=name)
    tensor = TensorProto.FromString(constants[name].SerializeToString())
    tensor.name = name
    return tensor


def _with_stand_ins(node: NodeProto) -> NodeProto:
    probe = NodeProto.FromString(node.SerializeToString())
    for attribute in probe.attribute:
        if attribute.ref_attr_name:
            if attribute.type not in _STAND_INS:
                raise NotConvertibleError("its conversion may depend on the caller's attributes")
            attribute.CopyFrom(helper.make_attribute(attribute.name, _STAND_INS[attribute.type]))
    return probe


def _essence(node: NodeProto) -> object:
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return node.op_type, list(node.input), list(node.output), attributes
