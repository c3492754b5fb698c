"""Turning stored operators into those that passes see."""

from collections.abc import Mapping

from onnx import AttributeProto, NodeProto

from burnish.pipeline.graph.operator import ML_DOMAIN, Operator, OperatorTable, standard_domain
from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.io.read.operators import LARGE_ATTRIBUTE_BYTES, StoredAttribute, StoredOperator
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.read.tensors import constant_attribute, read_tensor, with_side_data
from burnish.pipeline.io.wire.fields import parse, text

Bindings = Mapping[str, AttributeProto]

_LEARNED_PARAMETERS = (
    "nodes_",
    "class_",
    "target_",
    "leaf_",
    "membership_",
    "support_vectors",
    "coefficients",
)
"""The attributes of tree ensembles, SVMs and linear models on which no output's type or shape depends."""


def decode_operator(
    stored: StoredOperator, model: StoredModel, operators: OperatorTable, bindings: Bindings | None
) -> Operator | Tensor:
    """A stored operator, or the tensor of a Constant. In a function, `bindings` are the call's attributes."""
    proto = stored.proto if bindings is None else _bind(stored.proto, bindings)
    counts, embedded = (stored.input_count, stored.output_count), [*stored.embedded.values()]
    is_constant = proto.op_type == "Constant" and not proto.domain and counts == (0, 1)
    if (
        is_constant
        and not proto.attribute
        and [each.head.type for each in embedded] == [AttributeProto.TENSOR]
    ):
        return read_tensor(model.data, embedded[0].tensors[0], model.side_files)
    subgraph_attributes = tuple((each.head, each.graph_count) for each in embedded if each.graph_count)
    left = [each for each in embedded if _may_stay(each, proto, model)]
    if fetched := [_fetch(each, model) for each in embedded if not each.graph_count and each not in left]:
        proto = parse(NodeProto, proto.SerializeToString())
        proto.attribute.extend(fetched)
    operator = operators.decode(
        proto, *counts, subgraph_attributes, tuple(model.data[slice(*each.span)] for each in left)
    )
    if operator.kind == "Constant" and len(proto.attribute) == 1:
        return constant_attribute(proto.attribute[0], model.side_files) or operator
    return operator


def _may_stay(attribute: StoredAttribute, proto: NodeProto, model: StoredModel) -> bool:
    """Whether an attribute is large, and needed by no pass, no shape inference and no function's body."""
    start, end = attribute.span
    if end - start < LARGE_ATTRIBUTE_BYTES or attribute.graph_count or attribute.head.ref_attr_name:
        return False
    if attribute.holds_tensors and model.external_tensors:
        return False
    if not standard_domain(proto.domain) or model.functions.get(
        (proto.domain, proto.op_type, proto.overload)
    ):
        return False
    return proto.domain != ML_DOMAIN or attribute.head.name.startswith(_LEARNED_PARAMETERS)


def _fetch(stored: StoredAttribute, model: StoredModel) -> AttributeProto:
    encoded = model.data[slice(*stored.span)]
    if not stored.tensors:
        whole = with_side_data(encoded, "attribute", model.side_files) if stored.holds_tensors else encoded
        return parse(AttributeProto, whole)
    attribute = parse(AttributeProto, stored.head.SerializeToString())
    for span in stored.tensors:
        slot = attribute.t if attribute.type == AttributeProto.TENSOR else attribute.tensors.add()
        tensor = read_tensor(model.data, span, model.side_files)
        slot.CopyFrom(tensor.proto(text(tensor.header.name) if tensor.header else ""))
    return attribute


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
