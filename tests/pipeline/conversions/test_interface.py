"""Pinning sizes, choosing outputs and freezing initializers."""

import numpy as np
import onnx
import pytest

import burnish
from tests.pipeline.samples import MODELS, converted, normal, operators, parse, run, sizes, two_layers

FLATTEN = """g (float[batch, length, 4] "input:0", float[batch] other) => (float[batch, ?] y, float[batch] z)
    <int64[1] zero = {0}, int64[1] rest = {-1}> {
    shape = Shape("input:0")
    rows = Gather(shape, zero)
    target = Concat<axis = 0>(rows, rest)
    y = Reshape("input:0", target)
    z = Neg(other)
}"""


def test_a_pinned_shape_reaches_other_inputs_and_the_outputs():
    graph = converted(parse(FLATTEN), input_shapes={"input:0": (2, 3, 4)}).model.graph
    assert [*map(sizes, (*graph.input, *graph.output))] == [[2, 3, 4], [2], [2, 12], [2]]


def test_a_pinned_dimension_leaves_the_others_dynamic():
    model = converted(parse(FLATTEN), dims={"batch": 1}).model
    assert sizes(model.graph.input[0]) == [1, "length", 4]
    assert run(model, **{"input:0": normal(1, 7, 4), "other": normal(1)})[0].shape == (1, 28)


def test_an_input_of_unknown_rank_can_be_pinned():
    model = parse("g (float[] x) => (float[] y) { y = Relu(x) }")
    assert sizes(burnish.optimize(model, input_shapes={"x": [2, 3]}).model.graph.input[0]) == [2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shapes": {"input": (1, 1, 4)}}, "no input 'input'.*input:0"),
        ({"input_shapes": {"input:0": (1, 4)}}, "does not admit"),
        ({"input_shapes": {"input:0": (1, 1, 5)}}, "does not admit"),
        ({"input_shapes": {"input:0": (2, 1, 4), "other": (3,)}}, "'batch' is pinned to both 2 and 3"),
        ({"input_shapes": {"other": (3,)}, "dims": {"batch": 1}}, "pinned to both"),
        ({"dims": {"bacth": 1}}, "no input has a size named 'bacth'.*batch"),
        ({"outputs": ["traget"]}, "no value 'traget'.*target"),
    ],
)
def test_a_request_that_does_not_fit_the_model_says_why(options, cause):
    with pytest.raises(burnish.ConversionError, match=cause):
        burnish.optimize(parse(FLATTEN), **options)


def test_an_inner_value_becomes_an_output_and_the_rest_goes():
    model = converted(two_layers(), outputs=["hidden"]).model
    assert [(port.name, sizes(port)) for port in model.graph.output] == [("hidden", ["batch", 64])]
    assert [tensor.name for tensor in model.graph.initializer] == ["w1"]
    x = normal(3, 64)
    np.testing.assert_allclose(run(model, x=x)[0], np.maximum(x @ normal(64, 64, seed=1), 0), atol=1e-4)


def test_outputs_come_in_the_order_asked_for_even_if_passes_would_merge_them():
    model = converted(two_layers(), outputs=["y", "b", "a", "x", "w1", "y"]).model
    assert [port.name for port in model.graph.output] == ["y", "b", "a", "x", "w1"]


def test_inputs_that_the_outputs_do_not_need_go():
    model = converted(parse(FLATTEN), outputs=["z"]).model
    assert [port.name for port in model.graph.input] == ["other"]


def test_a_model_can_be_cut_before_an_operator_that_cannot_be_run():
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x)  b = vendor.Warp(a)  y = Neg(b) }")
    assert operators(converted(model, outputs=["a"]).model) == {"Relu": 1}
    with pytest.raises(burnish.ConversionError, match="type of 'b' cannot be derived"):
        burnish.optimize(model, outputs=["b"])


@pytest.mark.parametrize(
    ("nodes", "declared"),
    [
        (
            """cut = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[] o) {
                d = Identity(c)  o = Tanh(x)
            }>""",
            "FLOAT, ?x?x?",
        ),
        ("s = SplitToSequence(x)  cut = ConcatFromSequence<axis = 0, new_axis = 1>(s)", "FLOAT, ?x?x?"),
        ("cut = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0], intercepts = [0.5]>(x)", "FLOAT, ?x?"),
    ],
)
def test_a_type_that_inference_cannot_give_is_observed(nodes, declared):
    model = parse(f"g (float[b, 2] x, int64 n) => (float[] y) {{ {nodes}  y = Relu(cut) }}")
    [port] = converted(model, outputs=["cut"]).model.graph.output
    assert onnx.helper.printable_value_info(port) == f"%cut[{declared}]"


def test_a_sequence_can_be_an_output():
    model = parse(
        "g (float[b, 2] x) => (float[b, 2] y) { s = SplitToSequence(x)  y = ConcatFromSequence<axis = 0>(s) }"
    )
    [rows] = run(converted(model, outputs=["s"]).model, x=normal(3, 2))
    np.testing.assert_array_equal(np.concatenate(rows), normal(3, 2))


def test_options_combine():
    options = {"outputs": ["/m/embeddings/Add_output_0"], "opset": 18, "fp16": True, "order": "dfs"}
    model = converted(MODELS / "exported" / "bert_ts.onnx", **options).model
    assert operators(model).keys() >= {"Gather", "Add", "Cast"}
    assert "MatMul" not in operators(model)


OVERRIDABLE = "g (float[2] x, float[2] k) => (float[2] y) { m = Neg(k)  y = Mul(x, m) }"


def test_a_weight_that_is_also_an_input_can_still_be_overridden_and_gets_a_hint():
    result = converted(parse(OVERRIDABLE, k=normal(2)))
    assert run(result.model, x=np.float32([1, 2]), k=np.float32([3, 4]))[0].tolist() == [-3, -8]
    assert "--freeze-initializers" in result.report.warnings[0]


def test_frozen_weights_leave_the_inputs_and_fold():
    result = converted(parse(OVERRIDABLE, k=normal(2)), freeze_initializers=True)
    assert [port.name for port in result.model.graph.input] == ["x"]
    assert (operators(result.model), result.report.warnings) == ({"Mul": 1}, ())
