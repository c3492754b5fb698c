"""These passes remove nodes that return their input unchanged."""

from burnish.pipeline.analysis.quantized import is_quantized_weight
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import node_pass


@node_pass("Identity")
def remove_identity(node: Node, build: Builder) -> Value | None:
    """Removes an Identity, unless a graph output needs it to keep its name."""
    source, graph = node.inputs[0], node.graph
    if graph.is_output(node.output):
        # Before IR version 4 an initializer cannot be an output, nor before opset 9 every Constant.
        is_constant = source.constant is not None and (build.model.header.ir_version >= 4 or build.opset >= 9)
        is_free = source.producer.graph is graph if source.producer else is_constant
        if not is_free or graph.is_output(source) or (source.producer is None and graph.parent is not None):
            return None
    if source.constant is not None and source.uses > 1 and is_quantized_weight(node.output):
        build.postponed.append(node)
        return None
    return source


@node_pass("Dropout")
def remove_dropout(node: Node, build: Builder) -> list[Value | None] | None:
    """Removes a Dropout that is not in training mode and whose mask is unused."""
    training = node.optional(2)
    if training is not None and (training.array is None or training.array.any()):
        return None
    masks = node.outputs[1:]
    return None if any(mask.uses for mask in masks) else [node.inputs[0], *[None] * len(masks)]
