"""`burnish.GraphBuilder`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, TypeProto, helper, numpy_helper

from burnish.pipeline.authoring.parts import BuiltNode, BuiltValue, Names, ReadyMadeSubgraph, Subgraph
from burnish.pipeline.graph.operator import signature, standard_domain
from burnish.pipeline.version import VERSION

ValueLike = BuiltValue | BuiltNode | str
"""A value, a node with one output, or a value's name."""
ElemType = npt.DTypeLike | int
"""A NumPy type, or one of `onnx.TensorProto`'s."""
Shape = Sequence[int | str | None]

_WEIGHTS_NEED_NOT_BE_INPUTS_IR = 4


class GraphBuilder:
    """Builds an ONNX model. Misuse raises ValueError and leaves the builder as it was.

    Args:
        name: The graph's name.
        opset: The version of the standard operator set.
        domains: The versions of other operator sets; one that is not listed gets version 1.
    """

    def __init__(
        self, name: str = "graph", *, opset: int = 21, domains: Mapping[str, int] | None = None
    ) -> None:
        if not 1 <= opset <= onnx.defs.onnx_opset_version():
            raise ValueError(f"there is no opset {opset}")
        self._name = name
        self._parent: GraphBuilder | None = None
        self._opsets = {"": opset, **(domains or {})}
        self._value_names: Names[BuiltValue] = Names("value")
        self._node_names: Names[BuiltNode] = Names("node")
        self._inputs: dict[BuiltValue, TypeProto] = {}
        self._outputs: dict[BuiltValue, TypeProto | None] = {}
        self._constants: dict[BuiltValue, TensorProto] = {}
        self._nodes: list[BuiltNode] = []

    @property
    def inputs(self) -> tuple[BuiltValue, ...]:
        return tuple(self._inputs)

    @property
    def constants(self) -> tuple[BuiltValue, ...]:
        return tuple(self._constants)

    @property
    def nodes(self) -> tuple[BuiltNode, ...]:
        """This graph's own nodes, in the order in which they were added."""
        return tuple(self._nodes)

    @property
    def outputs(self) -> tuple[BuiltValue, ...]:
        return tuple(self._outputs)

    def add_input(self, name: str, elem_type: ElemType, shape: Shape) -> BuiltValue:
        """Declare an input. A size is a number, a name, or None if it is unknown."""
        declared = _tensor_type(elem_type, shape)
        value = self._value_names.add(BuiltValue(self._value_names.require_free(name), self))
        self._inputs[value] = declared
        return value

    def add_constant(
        self, elements: npt.ArrayLike, dtype: npt.DTypeLike | None = None, *, name: str | None = None
    ) -> BuiltValue:
        """Add a weight. Python's own floats become float32, and its integers int64."""
        tensor = numpy_helper.from_array(_array(elements, dtype))
        value = self._value_names.add(BuiltValue(self._value_names.choose(name, "constant"), self))
        self._constants[value] = tensor
        return value

    def add_node(
        self,
        op_type: str,
        /,
        *inputs: ValueLike | None,
        name: str | None = None,
        outputs: int | str | Sequence[str] = 1,
        domain: str = "",
        **attributes: Any,
    ) -> BuiltNode:
        """Add a node.

        Args:
            inputs: Values, nodes with one output, or names of values; None leaves an optional input out.
            outputs: How many there are, or their names.
            attributes: A graph is given as a builder from `subgraph`, or as a GraphProto.
        """
        domain = standard_domain(domain)
        if not domain and not onnx.defs.has(op_type, self._opsets[""]):
            raise ValueError(f"opset {self._opsets['']} has no operator {op_type!r}")
        reads = tuple(None if given is None else self._visible(given) for given in inputs)
        known = signature(domain, op_type, self._opsets.get(domain, 1))
        converted = {
            key: self._attribute(key, given, known.attribute_types.get(key) if known else None)
            for key, given in attributes.items()
            if given is not None
        }
        ready_made = [each for each in converted.values() if isinstance(each, ReadyMadeSubgraph)]
        within = {own for subgraph in ready_made for own in subgraph.own_names}
        name = self._node_names.choose(name, op_type)
        names = [self._value_names.choose(each, op_type.lower()) for each in _output_names(outputs)]
        clashes = {each for each in within if each in names or each in self._value_names.parts}
        clashes.update(each for each, count in Counter(names).items() if count > 1)
        if clashes:
            raise ValueError(f"there already is a value named {min(clashes)!r}")

        self._opsets.setdefault(domain, 1)
        self._value_names.reserved |= within
        writes = tuple(self._value_names.add(BuiltValue(each, self)) for each in names)
        self._nodes.append(self._node_names.add(BuiltNode(name, op_type, domain, reads, writes, converted)))
        return self._nodes[-1]

    def mark_output(
        self, value: ValueLike, elem_type: ElemType | None = None, shape: Shape | None = None
    ) -> None:
        """Make a value the next output. Its type is needed only where onnx cannot derive it."""
        found = self._visible(value)
        if found._graph is not self:
            raise ValueError(f"{found.name!r} belongs to an outer graph; pass it through an Identity")
        if found in self._outputs:
            raise ValueError(f"{found.name!r} already is an output")
        declared = elem_type is not None or shape is not None
        self._outputs[found] = (
            _tensor_type(0 if elem_type is None else elem_type, shape) if declared else None
        )

    def subgraph(self, name: str = "body") -> GraphBuilder:
        """A builder for a branch or a loop's body, which may read this graph's values."""
        inner = GraphBuilder(name)
        inner._parent, inner._opsets = self, self._opsets
        inner._value_names, inner._node_names = self._value_names, self._node_names
        return inner

    def rename_value(self, value: ValueLike, name: str) -> None:
        """Rename a value of any of the model's graphs. Every use follows."""
        self._value_names.rename(self._find(value), name)

    def rename_node(self, node: BuiltNode | str, name: str) -> None:
        """Rename a node of any of the model's graphs."""
        self._node_names.rename(self._node_names.find(node), name)

    def build(self) -> ModelProto:
        """A new model that has passed onnx's checker. The builder can be changed and built again."""
        if self._parent is not None:
            raise ValueError("a subgraph is built with its model; give it to a node as an attribute")
        if not self._outputs:
            raise ValueError("the graph has no output; call mark_output")
        imports = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        needed = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model = helper.make_model(
            self._graph_proto(),
            opset_imports=imports,
            ir_version=max(needed, _WEIGHTS_NEED_NOT_BE_INPUTS_IR),
            producer_name="burnish",
            producer_version=VERSION,
        )
        try:
            self._derive_outputs(model)
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"the model is not valid: {error}") from error
        return model

    def _derive_outputs(self, model: ModelProto) -> None:
        derived = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
        named = {dim.dim_param for each in self._inputs.values() for dim in each.tensor_type.shape.dim}
        for port, inferred in zip(model.graph.output, derived.graph.output, strict=True):
            own = {dim.dim_param for dim in port.type.tensor_type.shape.dim}
            port.type.CopyFrom(inferred.type)
            tensor = port.type.tensor_type
            is_tensor = port.type.WhichOneof("value") in (None, "tensor_type")
            if is_tensor and not (tensor.elem_type and tensor.HasField("shape")):
                raise ValueError(
                    f"the type and rank of {port.name!r} cannot be derived; give them to mark_output"
                )
            for dim in tensor.shape.dim:
                # onnx invents a name for each size that it does not know.
                if dim.HasField("dim_param") and dim.dim_param not in named | own:
                    dim.ClearField("dim_param")

    def _graph_proto(self) -> GraphProto:
        graph = GraphProto(name=self._name, node=[node._proto() for node in self._nodes])
        for value, declared in self._inputs.items():
            graph.input.add(name=value.name, type=declared)
        for value, tensor in self._constants.items():
            graph.initializer.append(tensor)
            graph.initializer[-1].name = value.name
        for value, given in self._outputs.items():
            graph.output.add(name=value.name, type=given or self._type_without_a_producer(value))
        return graph

    def _type_without_a_producer(self, value: BuiltValue) -> TypeProto | None:
        if tensor := self._constants.get(value):
            return _tensor_type(tensor.data_type, tensor.dims)
        return self._inputs.get(value)

    def _find(self, given: ValueLike) -> BuiltValue:
        if not isinstance(given, ValueLike):
            raise ValueError(f"a {type(given).__name__} is no value of the graph; use add_constant")
        return self._value_names.find(given.output if isinstance(given, BuiltNode) else given)

    def _visible(self, given: ValueLike) -> BuiltValue:
        value = self._find(given)
        graph: GraphBuilder | None = self
        while graph is not None and graph is not value._graph:
            graph = graph._parent
        if graph is None:
            raise ValueError(f"{value.name!r} belongs to a subgraph, and cannot be read outside it")
        return value

    def _attribute(self, name: str, given: Any, attribute_type: Any) -> AttributeProto | Subgraph:
        if isinstance(given, GraphBuilder):
            if given._parent is not self:
                raise ValueError(f"the graph for {name!r} must come from this builder's `subgraph`")
            return given
        if isinstance(given, GraphProto):
            return ReadyMadeSubgraph(given, self._visible)
        if attribute_type == AttributeProto.FLOAT:
            given = float(given)
        elif attribute_type == AttributeProto.FLOATS:
            given = [*map(float, given)]
        elif isinstance(given, np.ndarray):
            given = (
                given.tolist() if attribute_type == AttributeProto.INTS else numpy_helper.from_array(given)
            )
        try:
            return helper.make_attribute(name, given, attr_type=attribute_type)
        except TypeError as error:
            raise ValueError(f"the attribute {name!r} cannot be {given!r}: {error}") from error


def _output_names(outputs: int | str | Sequence[str]) -> Sequence[str | None]:
    if isinstance(outputs, int):
        return [None] * outputs
    return [outputs] if isinstance(outputs, str) else outputs


def _array(elements: npt.ArrayLike, dtype: npt.DTypeLike | None) -> npt.NDArray[Any]:
    array = np.asarray(elements, dtype)
    is_python_float = dtype is None and array.dtype == np.float64 and not hasattr(elements, "dtype")
    return array.astype(np.float32) if is_python_float else array


def _tensor_type(elem_type: ElemType, shape: Shape | None) -> TypeProto:
    if not isinstance(elem_type, int):
        dtype = np.dtype(elem_type)
        elem_type = TensorProto.STRING if dtype.kind in "OSU" else helper.np_dtype_to_tensor_dtype(dtype)
    sizes = shape and [size if size is None or isinstance(size, str) else int(size) for size in shape]
    return helper.make_tensor_type_proto(elem_type, sizes)
