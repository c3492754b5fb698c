import numpy as np
import onnx
import pytest

import burnish
from tests.pipeline.samples import converted, graphs, run, sizes


@pytest.fixture
def builder():
    builder = burnish.GraphBuilder("layer", opset=18)
    x = builder.add_input("x", np.float32, ["batch", 2])
    weight = builder.add_constant([[1.0, 2.0], [3.0, 4.0]], name="w")
    product = builder.add_node("MatMul", x, weight, name="product", outputs="p")
    builder.mark_output(builder.add_node("LeakyRelu", product, alpha=1, outputs="y"))
    return builder


def add_branches(builder):
    yes = builder.subgraph("yes")
    yes.mark_output(yes.add_node("Neg", "p", name="negate", outputs="inner"))
    no = onnx.parser.parse_graph("no () => (float[batch, 2] own) { own = Add(p, x) }")
    flag = builder.add_input("flag", bool, [])
    builder.mark_output(builder.add_node("If", flag, then_branch=yes, else_branch=no, outputs="z"))
    return yes


def names(parts):
    return [part.name for part in parts]


def test_it_builds_a_model_that_runs_and_can_be_optimized(builder):
    model = builder.build()
    assert (model.ir_version, model.opset_import[0].version, sizes(model.graph.output[0])) == (
        8,
        18,
        ["batch", 2],
    )
    assert run(converted(model).model, x=np.float32([[1, 1]]))[0].tolist() == [[4, 6]]


def test_it_lists_its_parts(builder):
    assert [*map(names, (builder.inputs, builder.constants, builder.outputs))] == [["x"], ["w"], ["y"]]
    assert [(node.name, node.op_type, names(node.inputs)) for node in builder.nodes] == [
        ("product", "MatMul", ["x", "w"]),
        ("LeakyRelu_0", "LeakyRelu", ["p"]),
    ]


def test_every_use_follows_a_rename_into_subgraphs_too(builder):
    add_branches(builder)
    earlier = builder.build()
    for old, new in {"x": "image", "w": "kernel", "p": "x", "inner": "p", "z": "chosen"}.items():
        builder.rename_value(old, new)
    builder.rename_node("negate", "flip")
    builder.rename_node(builder.nodes[0], "negate")
    model = builder.build()
    assert [(n.name, *n.input, *n.output) for graph in graphs(model.graph) for n in graph.node] == [
        ("negate", "image", "kernel", "x"),
        ("LeakyRelu_0", "x", "y"),
        ("If_0", "flag", "chosen"),
        ("flip", "x", "p"),
        ("", "x", "image", "own"),
    ]
    assert run(model, image=np.float32([[1, 1]]), flag=np.array(False))[1].tolist() == [[5, 7]]
    assert names(earlier.graph.input) == ["x", "flag"]


def test_a_handle_outlives_a_rename(builder):
    [x] = builder.inputs
    builder.rename_value(x, "renamed")
    builder.mark_output(builder.add_node("Abs", x))
    assert builder.build().graph.node[-1].input == ["renamed"]


def test_made_up_names_avoid_those_that_are_taken(builder):
    builder.rename_value("p", "abs_0")
    builder.rename_node("product", "Abs_0")
    node = builder.add_node("Abs", "x")
    assert (node.name, node.output.name) == ("Abs_1", "abs_1")


def test_loops_several_outputs_and_inputs_left_out():
    builder = burnish.GraphBuilder()
    x = builder.add_input("x", onnx.TensorProto.FLOAT, [4])
    left, right = builder.add_node("Split", x, outputs=2, num_outputs=2).outputs
    body = builder.subgraph()
    body.add_input("turn", np.int64, [])
    body.mark_output(body.add_node("Identity", body.add_input("on", bool, [])))
    body.mark_output(body.add_node("Add", body.add_input("sum", np.float32, [2]), right))
    builder.mark_output(builder.add_node("Loop", builder.add_constant(3), None, left, body=body), shape=[2])
    builder.mark_output(builder.add_constant(["a", "b"]))
    total, words = run(builder.build(), x=np.float32([1, 2, 3, 4]))
    assert (total.tolist(), words.tolist()) == ([10, 14], ["a", "b"])


def test_a_vendor_operator_needs_its_type_given(builder):
    builder.mark_output(
        builder.add_node("Warp", "y", domain="vendor", table=np.ones(2)), np.float32, [None, 2]
    )
    assert [(entry.domain, entry.version) for entry in builder.build().opset_import] == [
        ("", 18),
        ("vendor", 1),
    ]
    builder.mark_output(builder.add_node("Warp", "y", domain="vendor", outputs="untyped"))
    with pytest.raises(ValueError, match="'untyped' cannot be derived"):
        builder.build()


SHADOWING = onnx.parser.parse_graph("g () => (float[2] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda b: b.rename_value("p", "w"), "already is a value named 'w'"),
        (lambda b: b.rename_value("p", "inner"), "already is a value"),
        (lambda b: b.rename_value("p", "own"), "already is a value"),
        (lambda b: b.rename_value("p", ""), "not empty"),
        (lambda b: b.rename_value("nothing", "q"), "no such value"),
        (lambda b: b.rename_node("product", "negate"), "already is a node"),
        (lambda b: b.add_input("p", np.float32, []), "already is a value"),
        (lambda b: b.add_node("Split", "x", outputs=["a", "a"]), "already is a value"),
        (lambda b: b.add_node("Abs", "x", name="product"), "already is a node"),
        (lambda b: b.add_node("If", "flag", then_branch=SHADOWING), "already is a value named 'y'"),
        (lambda b: b.add_node("Abs", "inner"), "belongs to a subgraph"),
        (lambda b: b.add_node("Abs", np.ones(2)), "use add_constant"),
        (lambda b: b.add_node("Abs", burnish.GraphBuilder().add_input("x", bool, [])), "no such value"),
        (lambda b: b.add_node("Gelu", "x"), "opset 18 has no operator 'Gelu'"),
        (lambda b: b.add_node("Softmax", "x", axis="last"), "attribute 'axis'"),
        (lambda b: b.subgraph().mark_output("x"), "outer graph"),
        (lambda b: b.mark_output("y"), "already is an output"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(builder, misuse, cause):
    add_branches(builder)
    before = builder.build()
    with pytest.raises(ValueError, match=cause):
        misuse(builder)
    assert builder.build() == before


def test_a_model_that_the_checker_refuses_is_not_built(builder):
    builder.add_node("Add", "x", builder.add_constant([1, 2]), name="mixed")
    with pytest.raises(ValueError, match=r"not valid.*mixed"):
        builder.build()
