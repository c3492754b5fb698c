"""What rewrites keep for people and tools: names, metadata, annotations, sharding and declared types."""

import numpy as np
import onnx
import pytest

import burnish
from tests.pipeline.samples import MODELS, converted, normal, operators, parse, run, sizes


def names(items):
    return [item.name for item in items]


def test_folded_weights_are_named_after_their_layers():
    model = onnx.load(MODELS / "exported/resnet_dy.onnx")
    result = burnish.optimize(model, verify=False).model.graph

    convs = {node.name: node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for node in (node for node in result.node if node.op_type == "Conv"):
        assert node.input[1:] == [f"{convs[node.name]}_folded", f"{convs[node.name]}_folded_bias"]
    assert all(names(result.node))
    assert {name for node in result.node for name in node.output} <= {
        *names(result.value_info),
        *names(result.output),
    }


def test_a_new_operator_is_named_after_the_one_it_replaces():
    model = parse(
        """g (float[n, 4] x) => (float[n, 4] y) {
            ["/fc/MatMul"] a = MatMul(x, w)
            ["/fc/Add"] b = Add(a, bias)
            ["/fc/MatMul/Gemm"] y = Relu(b)
        }""",
        w=normal(4, 4),
        bias=normal(4),
    )
    model.graph.node[0].metadata_props.add(key="module", value="fc")
    gemm, relu = converted(model).model.graph.node

    assert (gemm.name, relu.name) == ("/fc/MatMul/Gemm_1", "/fc/MatMul/Gemm")
    assert gemm.metadata_props[0].value == "fc"


def test_inlined_nodes_are_named_after_their_calls():
    model = parse(
        """g (float[n] x) => (float[n] y) { [first] a = local.Wave(x) [second] y = local.Wave(a) }
        <domain: "local", opset_import: ["": 17]> Wave (p) => (r) { [curve] q = Sin(p) r = Exp(q) }"""
    )
    result = converted(model).model.graph
    assert names(result.node) == ["first/curve", "first/Exp", "second/curve", "second/Exp"]
    assert result.node[0].output == ["first/curve_output_0"]


def test_sharding_specifications_follow_their_tensors():
    model = parse(
        """g (float[n, 4] x) => (float[n, 4] y) {
            copy = Identity(x)
            [layer] a = MatMul(copy, w)
            y = Mul(a, scale)
        }""",
        w=normal(4, 4),
        scale=normal(4),
    )
    model.ir_version = 11
    model.configuration.add(name="pair", num_devices=2)
    configuration = model.graph.node[1].device_configurations.add(configuration_id="pair")
    for name in ("copy", "w", "a"):
        configuration.sharding_spec.add(tensor_name=name, device=[0, 1])

    (layer,) = converted(model).model.graph.node
    assert [spec.tensor_name for spec in layer.device_configurations[0].sharding_spec] == [
        "x",
        "w_folded",
        "y",
    ]


@pytest.mark.parametrize("declared", ["n, -1, 4", "n, 7, 4", "n, 12"])
def test_a_declared_size_that_becomes_provably_wrong_is_corrected(declared):
    model = parse(
        f"""g (float[n, 12] x) => (float[{declared}] y) <int64[2] rest = {{3, 4}}> {{
            batch = Shape<end = 1>(x)
            target = Concat<axis = 0>(batch, rest)
            y = Reshape(x, target)
        }}"""
    )
    assert sizes(converted(model, verify=False).model.graph.output[0]) == ["n", 3, 4]


@pytest.mark.parametrize("opset", [7, 9])
def test_a_model_of_ir_version_3_gains_no_inputs(opset):
    model = parse(
        """g (float[n, 2] x) => (float[n, 2] y, float[2] table) {
            one = Constant<value = float[2] {1, 2}>()
            table = Neg(one)
            y = Add(x, table)
        }""",
        opset,
        ir_version=3,
    )
    result = converted(model).model
    assert (names(result.graph.input), operators(result)["Neg"]) == (["x"], 0)


def test_a_model_of_ir_version_3_lists_its_weights_but_not_its_small_constants():
    model = parse(
        """g (float[n, 2] x, float[2, 2] w) => (float[n, 2] y) {
            k = Constant<value = float[2] {1, 2}>()
            h = MatMul(x, w)
            y = Max(h, k)
        }""",
        9,
        ir_version=3,
        w=normal(2, 2),
    )
    assert names(converted(model).model.graph.input) == ["x", "w"]


def test_a_new_integer_constant_does_not_become_an_input_before_opset_9():
    model = parse(
        "g (float[5, 2] x) => (float[5, 2] y, int64[2] s) { y = Relu(x)  s = Shape(y) }", 8, ir_version=3
    )
    result = converted(model).model
    assert (names(result.graph.input), operators(result), result.ir_version) == (["x"], {"Relu": 1}, 4)


def test_a_folded_value_is_annotated_with_its_shape():
    model = parse(
        """g (float[n, 8] x) => (float[n, 4] y)
        <int64[1] zero = {0}, int64[1] end = {8}, int64[1] one = {1}, int64[] steps> {
            steps = Add(one, one)
            y = Slice(x, zero, end, one, steps)
        }""",
        11,
    )
    [annotation] = converted(model).model.graph.value_info
    assert onnx.helper.printable_value_info(annotation) == "%steps[INT64, 1]"


def test_two_outputs_of_a_type_that_identity_refuses_are_both_computed():
    model = parse(
        """g (float[n, 2] x) => (seq(map(int64, float)) y, seq(map(int64, float)) z) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
            z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
        }"""
    )
    assert operators(converted(model, verify=False).model) == {"ZipMap": 2}


def test_a_vendor_body_keeps_its_names_and_still_sees_the_outer_value():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            outer = Identity(x)
            y = vendor.Search(x) <body = step (float[2] x) => (float[2] y) { y = Sub(x, outer) }>
        }"""
    )
    copy, search = burnish.optimize(model, verify=False).model.graph.node
    body = search.attribute[0].g

    assert (names(body.input), names(body.output)) == (["x"], ["y"])
    assert (copy.input, body.node[0].input) == (["x"], ["x", copy.output[0]])


def test_the_stacked_output_of_a_loop_can_be_cut_out():
    model = parse(
        """g (float[3] x, int64 count) => (float[?, 3] y) {
            last, stacked = Loop(count, "", x) <body = b (int64 i, bool go, float[3] s) =>
                (bool more, float[3] next, float[3] each) { more = Identity(go) next = Sin(s) each = Cos(s) }>
            y = Relu(stacked)
        }"""
    )
    result = converted(model, verify=False, outputs=["last", "stacked"]).model
    assert [sizes(port) for port in result.graph.output] == [[3], [0, 3]]
    assert run(result, x=normal(3), count=np.array(0))[1].shape == (0, 3)


@pytest.mark.parametrize(("last", "declared"), [("Relu(a)", -1), ("Concat<axis = 0>(a, a)", 0)])
def test_a_size_of_minus_one_is_kept_unless_onnx_would_compute_with_it(last, declared):
    model = parse(f"g (float[-1, 4] x) => (float[-1, 4] y) {{ s = Shape(x) a = Reshape(x, s) y = {last} }}")
    result = converted(model, verify=False).model.graph
    assert sizes(result.input[0]) == sizes(result.output[0]) == [declared, 4]


def test_equal_constant_outputs_of_a_branch_are_no_change_the_second_time():
    text = """g (bool flag, float[1, 2] x) => (float[1, 2] y, float[1, 2] z) {
        y, z = If(flag) <
            then_branch = yes () => (float[1, 2] a, float[1, 2] b) { a = Neg(x)  b = Abs(x) },
            else_branch = no () => (float[1, 2] a, float[1, 2] b) {
                a = Constant <value = float[1, 2] {0, 0}> ()
                b = Constant <value = float[1, 2] {0, 0}> ()
            }>
    }"""
    once = burnish.optimize(parse(text)).model
    twice = burnish.optimize(once)
    assert (twice.report.rewrites, twice.model) == ({}, once)
