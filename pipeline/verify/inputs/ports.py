"""The inputs that a model must be fed, and what its graph shows about the values they take."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from burnish.pipeline.io.read.loader import size_name
from burnish.pipeline.verify.nodes import all_nodes

Dim = int | str | None
"""A fixed size, a name, or unknown."""

# What goes into these comes out with about the same values, and so is still an index, a count or an image.
_CARRIERS = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear"}
    | {"DynamicQuantizeLinear", "BatchNormalization", "InstanceNormalization", "Resize"}
    | {"ArrayFeatureExtractor", "StringNormalizer", "StringSplit", "Tokenizer"}
)
_MIXERS = frozenset({"Add", "Clip", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Where"})
_WINDOWED = frozenset(
    {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv", "SpaceToDepth", "STFT"}
)
_VOCABULARIES = frozenset({"cats_strings", "keys_strings", "pool_strings", "string_vocabulary"})
_MOST_STEPS = 200
_MOST_WORDS = 16


@dataclass
class Port:
    """One input."""

    name: str
    type: onnx.TypeProto
    dims: list[Dim] | None
    """Of the tensor, or of the tensors in a sequence or an optional; None if the rank is unknown."""
    rows: int | None = None
    """The size of the smallest table that its values index."""
    windowed: bool = False
    """Whether it reaches a convolution or the like, as images and sound do."""
    operand: tuple[str, int] | None = None
    """The operator and position at which it is first read."""
    needed_size: tuple[int, int] | None = None
    """An axis, and the size that a weight demands of it."""
    needed_rank: int | None = None
    words: tuple[str, ...] = ()
    """Strings that an encoder which reads it knows."""

    def named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None


def tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The tensor type inside any sequences and optionals; empty for a map."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return tensor_type(declared.sequence_type.elem_type)
        case "optional_type":
            return tensor_type(declared.optional_type.elem_type)
    return declared.tensor_type


def read_ports(skeleton: onnx.ModelProto) -> list[Port]:
    graph = skeleton.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {sparse.values.name for sparse in graph.sparse_initializer}
    ports = [Port(v.name, v.type, _dims(tensor_type(v.type))) for v in graph.input if v.name not in weights]
    readers = _Readers(skeleton)
    for port in ports:
        readers.describe(port)
    return ports


def _dims(tensor: onnx.TypeProto.Tensor) -> list[Dim] | None:
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else size_name(dim) or None
        for dim in tensor.shape.dim
    ]


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


class _Readers:
    """Who reads each value. Scopes are not told apart: a wrong hint only costs an attempt."""

    def __init__(self, skeleton: onnx.ModelProto) -> None:
        self._uses: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._weights = {tensor.name: tuple(tensor.dims) for tensor in skeleton.graph.initializer}
        self._functions = {(f.domain, f.name): f for f in skeleton.functions}
        for node in all_nodes(skeleton):
            inputs = node.input[:]
            for position, name in enumerate(inputs):
                self._uses[name].append((node, position))
            if node.op_type == "Constant" and node.attribute and node.output:
                self._weights[node.output[0]] = tuple(node.attribute[0].t.dims)
            elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and inputs and node.output:
                self._weights[node.output[0]] = self._weights.get(inputs[0], ())

    def describe(self, port: Port) -> None:
        for node, position in self._uses[port.name]:
            port.operand = port.operand or (node.op_type, position)
            if position == 0:
                self._note_weight(port, node)
        for node, position in self._reached(port.name):
            for attribute in node.attribute:
                if attribute.name in _VOCABULARIES:
                    port.words += tuple(w.decode(errors="replace") for w in attribute.strings[:_MOST_WORDS])
            if node.op_type in _WINDOWED and position == 0:
                port.windowed = True
            elif node.op_type in ("Gather", "GatherElements") and position == 1:
                table, axis = self._weights.get(node.input[0], ()), _attribute(node, "axis", 0)
                if -len(table) <= axis < len(table):
                    port.rows = min(table[axis], port.rows or table[axis])

    def _note_weight(self, port: Port, node: onnx.NodeProto) -> None:
        weight = self._weights.get(node.input[1], ()) if len(node.input) > 1 else ()
        if len(weight) < 2:
            return
        if node.op_type == "Conv":
            port.needed_size, port.needed_rank = (1, weight[1] * _attribute(node, "group", 1)), len(weight)
        elif node.op_type == "MatMul":
            port.needed_size = (-1, weight[-2])
        elif node.op_type == "Gemm" and not _attribute(node, "transA", 0):
            port.needed_size, port.needed_rank = (1, weight[1 if _attribute(node, "transB", 0) else 0]), 2

    def _reached(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nearest reads of a value and of what is carried on from it."""
        pending, seen = deque([name]), {name, ""}
        while pending and len(seen) < _MOST_STEPS:
            for node, position in self._uses[pending.popleft()]:
                yield node, position
                onward = []
                if function := self._functions.get((node.domain, node.op_type)):
                    onward = function.input[position : position + 1]
                elif node.op_type in _MIXERS or (node.op_type in _CARRIERS and position == 0):
                    onward = node.output[:]
                pending.extend(value for value in onward if value not in seen)
                seen.update(onward)
