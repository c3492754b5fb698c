"""`--outputs` and `--freeze-initializers`: changing which values a caller gives and gets."""

from collections.abc import Callable, Mapping, Sequence

from onnx import TypeProto, ValueInfoProto, helper

from burnish.pipeline.errors import ConversionError
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Graph
from burnish.pipeline.graph.types import TensorType
from burnish.pipeline.io.wire.fields import parse
from burnish.pipeline.passes.inlining import drop_dead_nodes

TypeObserver = Callable[[Sequence[str]], Mapping[str, TypeProto]]
"""Runs the model to find the types of those of these values that it can."""


def freeze_initializers(model: Model) -> None:
    graph = model.graph
    graph.keep_inputs([value not in graph.defaults for value in graph.inputs])
    for value, tensor in graph.defaults.items():
        model.constants.add(value, tensor)
    graph.defaults = {}


def overridable_weights_hint(graph: Graph) -> str | None:
    """Advice for a model whose weights would allow more rewrites if they were constants."""
    in_use = [value for value in graph.defaults if value.uses]
    blocked = (
        node.kind in ("BatchNormalization", "Reshape", "Slice")
        or all(operand.constant is not None or operand in graph.defaults for operand in node.inputs)
        for value in in_use
        for node in value.readers()
        if node.op.is_pure
    )
    if not any(blocked):
        return None
    return (
        f"weights that are also listed as inputs ({len(in_use):,} here) block rewrites, since callers may "
        "override them; --freeze-initializers treats them as constants"
    )


def drop_what_outputs_do_not_need(model: Model) -> None:
    graph = model.graph
    drop_dead_nodes(model)
    model.unread_weights.clear()
    graph.keep_inputs([value.uses > 0 for value in graph.inputs])
    graph.defaults = {value: tensor for value, tensor in graph.defaults.items() if value.uses}


def declare_outputs(graph: Graph, observe: TypeObserver) -> None:
    """Give a type to each output that used to be an inner value. onnx's checker wants a rank too."""
    incomplete = []
    for value, port in zip(graph.outputs, graph.header.output, strict=True):
        if port.HasField("type"):
            continue
        annotation = graph.value_info.get(port.name)
        if value.shape is None and annotation is not None:
            port.type.CopyFrom(parse(ValueInfoProto, annotation).type)
        elif value.type.elem_type:
            port.type.CopyFrom(
                helper.make_tensor_type_proto(value.type.elem_type, _declared_shape(value.type))
            )
        if port.type.WhichOneof("value") in (None, "tensor_type") and not port.type.tensor_type.HasField(
            "shape"
        ):
            incomplete.append(port)
    observed = observe([port.name for port in incomplete]) if incomplete else {}
    for port in incomplete:
        if port.name in observed:
            port.type.CopyFrom(observed[port.name])
        elif port.type.WhichOneof("value") is None:
            raise ConversionError(f"the type of {port.name!r} cannot be derived, so it cannot be an output")


def _declared_shape(derived: TensorType) -> list[int | str | None] | None:
    if derived.shape is None:
        return None
    return [size if isinstance(size, int) else sizes.name_of(size) for size in derived.shape]
