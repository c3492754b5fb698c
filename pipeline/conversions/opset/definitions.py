"""What the standard itself says an operator computes: its function body, and its reference implementation."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper, numpy_helper

from burnish.pipeline.conversions.opset.call import Call, NotConvertibleError, attribute_value, schema_of
from burnish.pipeline.graph.kinds import RANDOM
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.types import ABSENT, DTYPES, Array

_MOST_STATIC_ELEMENTS = 4096
_DEEPEST_STATIC_CHAIN = 32
_CONSTANT_DTYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32}


class Statics:
    """The elements of small values that are computed from constants, such as axes and pads."""

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}

    def elements(self, value: Value, depth: int = 0) -> Array | None:
        if value.constant is not None:
            return value.constant.array
        known = value.type
        if known.numbers is not None and known.fixed_shape is not None:
            return np.array(known.numbers, DTYPES[known.elem_type]).reshape(known.fixed_shape)
        if value not in self._known and depth < _DEEPEST_STATIC_CHAIN:
            self._known[value] = self._compute(value, depth)
        return self._known.get(value)

    def _compute(self, value: Value, depth: int) -> Array | None:
        node = value.producer
        if (
            node is None
            or not node.op.is_pure
            or np.prod(value.type.fixed_shape or ()) > _MOST_STATIC_ELEMENTS
        ):
            return None
        arrays = []
        for operand in node.inputs:
            arrays.append(None if operand.type is ABSENT else self.elements(operand, depth + 1))
            if arrays[-1] is None and operand.type is not ABSENT:
                return None
        results = _reference(node.op.proto, arrays, len(node.outputs), node.op.version)
        return None if results is None else results[node.outputs.index(value)]


def evaluated(call: Call) -> list[Value] | None:
    """The outputs as constants, if all inputs are. The target need not have the operator then."""
    arrays = [call.static(slot) for slot in range(len(call.inputs))]
    is_static = all(
        array is not None or value is None for array, value in zip(arrays, call.inputs, strict=True)
    )
    if not (is_static and arrays) or call.op_type in RANDOM or (proto := _proto(call)) is None:
        return None
    results = _reference(proto, arrays, len(call.used), call.opset)
    return results and [value for array in results if (value := call.context.value(array))]  # type: ignore[return-value]


def _reference(
    operator: NodeProto, arrays: Sequence[Array | None], count: int, opset: int
) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator

    names = ["" if array is None else f"x{slot}" for slot, array in enumerate(arrays)]
    node = NodeProto(op_type=operator.op_type, attribute=operator.attribute, input=names)
    node.output.extend(f"y{slot}" for slot in range(count))
    function = helper.make_function(
        "", "node", [*filter(None, names)], node.output, [node], [helper.make_opsetid("", opset)]
    )
    feed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(function).run(None, feed, attributes={})
    except Exception:  # The implementations raise whatever NumPy does.
        return None
    is_tensors = all(isinstance(each, np.ndarray | np.generic) for each in results)
    return [np.asarray(each) for each in results] if is_tensors else None


def _proto(call: Call) -> NodeProto | None:
    """The call as a node that reads `x0`, `x1` and so on. None if it does not fit its own schema."""
    schema = schema_of(call.op_type, call.opset)
    if schema is None or not call.attributes.keys() <= schema.attributes.keys():
        return None
    node = NodeProto(op_type=call.op_type)
    node.input.extend("" if value is None else f"x{slot}" for slot, value in enumerate(call.inputs))
    node.output.extend(f"y{slot}" if used or not slot else "" for slot, used in enumerate(call.used))
    for name, value in call.attributes.items():
        node.attribute.append(helper.make_attribute(name, value, attr_type=int(schema.attributes[name].type)))  # type: ignore[call-overload]
    return node


def by_definition(call: Call) -> list[Value] | None:
    """The operator's function body in its place, if the standard gives one that the target can express."""
    schema, node = schema_of(call.op_type, call.opset), _proto(call)
    if schema is None or node is None:
        return None
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [_type_proto(call, value).SerializeToString() for value in call.inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            min(versions), node.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        encoded = schema.get_function_with_opset_version(min(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(encoded)
    if not function.node:
        return None
    opset = next((entry.version for entry in function.opset_import if not entry.domain), min(versions))
    values = dict(zip(function.input, call.inputs, strict=False))
    try:
        _expand(call, function.node, opset, values)
    except NotConvertibleError:
        return None
    outputs = [values.get(name) for name in function.output[: len(call.used)]]
    if any(used and value is None for used, value in zip(call.used, outputs, strict=False)):
        return None
    return [value or call[0] for value in outputs]


def _type_proto(call: Call, value: Value | None) -> TypeProto:
    if value is None or not (elem_type := call.context.elem_type(value)):
        return TypeProto()
    shape = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(elem_type, shape)


def _expand(call: Call, nodes: Iterable[NodeProto], opset: int, values: dict[str, Value | None]) -> None:
    context = call.context
    for node in nodes:
        inputs = [values.get(name) for name in node.input]
        attributes = {
            each.name: value
            for each in node.attribute
            if (value := call.get(each.ref_attr_name) if each.ref_attr_name else attribute_value(each))
            is not None
        }
        outputs: Sequence[Value | None]
        if node.op_type == "Constant":
            [(name, given)] = attributes.items()
            dtype = _CONSTANT_DTYPES.get(name, np.float32)
            outputs = [
                context.value(numpy_helper.to_array(given) if name == "value" else np.array(given, dtype))
            ]
        elif node.op_type == "If" and inputs[0] and (condition := context.static(inputs[0])) is not None:
            branch = attributes["then_branch" if condition.item() else "else_branch"]
            _expand(call, branch.node, opset, values)
            outputs = [values[port.name] for port in branch.output]
        elif node.op_type == "Identity":
            outputs = inputs
        elif any(each.type == AttributeProto.GRAPH for each in node.attribute):
            raise NotConvertibleError("its definition has a subgraph")
        else:
            if node.op_type == "Range":
                # AffineGrid's body gives it lists of one element, which onnx's own checker refuses.
                inputs = [
                    call.op("Reshape", each, []) if each and each.type.rank else each for each in inputs
                ]
            used = [bool(name) for name in node.output]
            outputs = context.emit(Call(context, node.op_type, opset, inputs, attributes, used))
        values.update((name, value) for name, value in zip(node.output, outputs, strict=False) if name)
