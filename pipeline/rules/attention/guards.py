"""An If that keeps empty tensors from an operator that onnxruntime refuses to run on them."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper, numpy_helper

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import SINK, Graph, Node, Value
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import BOOL, DTYPES, Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.rules.attention.shapes import Shapes

_BRANCHES = tuple(
    (AttributeProto(name=name, type=AttributeProto.GRAPH), 1) for name in ("then_branch", "else_branch")
)


def unless_empty(
    build: Builder,
    shapes: Shapes,
    extents: Sequence[Dim],
    compute: Callable[[], list[Value]],
    results: Sequence[Shape],
    elem_type: int,
) -> list[Value]:
    """What `compute` builds or, where one of `extents` is 0, zeros in the shapes `results`."""
    tested, doubtful = NonzeroSizes(), []
    for size in extents:
        if size not in build.model.nonzero and size not in tested:
            tested.add(size)
            doubtful.append(size)
    if not doubtful:
        return compute()
    anchor = build.anchor
    assert anchor is not None
    condition = build.op("Cast", shapes.measure([sizes.product(doubtful)]), to=BOOL)
    targets = [shapes.measure(shape) for shape in results]
    zero = numpy_helper.from_array(np.zeros(1, DTYPES[elem_type]))
    branches = (
        _branch(build, anchor, "attention", compute),
        _branch(
            build, anchor, "empty", lambda: [build.op("ConstantOfShape", t, value=zero) for t in targets]
        ),
    )
    operator = build.model.operators.decode(NodeProto(op_type="If"), 1, len(results), _BRANCHES)
    node = Node(operator, [condition], [Value(None) for _ in results], b"", anchor.graph, anchor.position)
    node.subgraphs = branches
    for branch in branches:
        branch.owner = node
    build.built.append(build.model.add(node))
    build.inference.infer(node)
    return node.outputs


def _branch(build: Builder, anchor: Node, name: str, compute: Callable[[], list[Value]]) -> Graph:
    graph = Graph(GraphProto(name=name), anchor.graph)
    build.anchor = Node(SINK, [], [], b"", graph, anchor.position)
    outputs = compute()
    build.anchor = anchor
    graph.output_names = [f"{name}_output{index or ''}" for index in range(len(outputs))]
    for output_name, value in zip(graph.output_names, outputs, strict=True):
        graph.header.output.append(helper.make_tensor_value_info(output_name, value.type.elem_type, None))
    graph.sink = Node(SINK, outputs, [], b"", graph, anchor.position)
    return graph


def unguarded(node: Node, build: Builder) -> list[Value] | None:
    """If this If is such a guard, move its Attention out of it, and return that one's outputs."""
    full, empty = node.subgraph("then_branch"), node.subgraph("else_branch")
    if (full.header.name, empty.header.name) != ("attention", "empty") or len(full.nodes()) != 1:
        return None
    if not all(value.produced_by("Attention") for value in full.outputs):
        return None
    for value in full.outputs:
        value.name = None
    build.revisit(build.model.hoist(full, node.graph))
    return full.outputs
