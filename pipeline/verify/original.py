"""Describing the original model to the verifier, without its weights."""

from operator import attrgetter

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from burnish.pipeline.graph.kinds import RANDOM
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Graph, Node, Value
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.chunks import Chunk, nested, stream
from burnish.pipeline.io.wire.fields import Span, parse, split_off
from burnish.pipeline.io.write.reorder import Reorderer

_MOST_NODES = 50_000
_SMALL_TENSOR_BYTES = 1024


def skeleton_of(stored: StoredModel) -> ModelProto:
    """The model, sorted and without large payloads; of a very large graph, only the interface."""

    def hollow(span: Span) -> list[Chunk] | None:
        if span[1] - span[0] <= _SMALL_TENSOR_BYTES:
            return None
        tensor = parse(
            TensorProto, split_off(stored.data, span, tags.TENSOR_RAW_DATA, tags.TENSOR_FLOAT_DATA)[0]
        )
        head = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        head.data_location = TensorProto.EXTERNAL
        return [head.SerializeToString()]

    graph, pieces = stored.graph, [stored.header.SerializeToString()]
    if graph.node_count > _MOST_NODES:
        interface = parse(GraphProto, graph.header(tags.GRAPH_INITIALIZER, tags.GRAPH_VALUE_INFO))
        for value_id in np.intersect1d(graph.input_ids, graph.initializer_ids).tolist():
            interface.initializer.add(name=graph.name(value_id), data_location=TensorProto.EXTERNAL)
        skeleton = parse(ModelProto, pieces[0])
        skeleton.graph.CopyFrom(interface)
        return skeleton
    reorderer = Reorderer("keep", "cpu", hollow)
    bodies = [(tags.MODEL_GRAPH, graph), *((tags.MODEL_FUNCTION, each.body) for each in stored.functions)]
    encoded = [piece for tag, body in bodies for piece in nested(tag, reorderer.encode(body))]
    return parse(ModelProto, b"".join(stream([*pieces, *encoded])))


def random_outputs(model: Model) -> frozenset[str]:
    """The outputs that depend on a random operator or a training Dropout."""
    random: set[Value] = set()
    if any(_draws(node, model) for node in model.nodes if not node.op.is_pure):
        _spread(model.graph, model, random)
    graph = model.graph
    return frozenset(
        name for name, value in zip(graph.output_names, graph.outputs, strict=False) if value in random
    )


def _spread(graph: Graph, model: Model, random: set[Value]) -> bool:
    """Mark what depends on chance, and say whether anything in this graph does."""
    found = not random.isdisjoint(graph.outputs)
    for node in sorted(graph.nodes(), key=attrgetter("position")):
        within = [_spread(subgraph, model, random) for subgraph in node.subgraphs]
        if any(within) or _draws(node, model) or not random.isdisjoint(node.inputs):
            random.update(node.outputs)
            found = True
    return found


def _draws(node: Node, model: Model) -> bool:
    if node.kind == "Dropout":
        training = node.optional(2)
        return training is not None and (training.array is None or bool(training.array.any()))
    if function := model.functions.get(node.op.function_key):
        inner = model.functions.expand(model.functions.direct_counts(function.body))
        return any(op_type in RANDOM or op_type == "Dropout" for _, op_type, _ in inner)
    return node.kind in RANDOM
