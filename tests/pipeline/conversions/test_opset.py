import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import burnish
from burnish.pipeline.conversions import adapter
from tests.pipeline.samples import (
    MODELS,
    converted,
    normal,
    operators,
    parse,
    run,
    two_layers,
    without_passes,
)

AXES_AS_ATTRIBUTES = """g (float[n, 3, 4] x) => (float[n, 4] y) {
    [soft] a = Softmax<axis = 1>(x)
    [sum] y = ReduceSum<axes = [1], keepdims = 0>(a)
}"""


def opset(proto):
    return next(entry.version for entry in proto.opset_import if entry.domain == "")


@pytest.mark.parametrize(
    ("name", "target"),
    [("bert_ts", 21), ("yolo_ts", 23), ("script_ifloop_ts", 21), ("llama_kv_dy", 17), ("resnet_dy", 13)],
)
def test_exported_models_go_up_and_down(name, target):
    assert opset(converted(MODELS / "exported" / f"{name}.onnx", opset=target).model) == target


def test_an_operator_whose_meaning_changed_keeps_the_old_one():
    result = without_passes(parse(AXES_AS_ATTRIBUTES, opset=11), opset=18)
    assert operators(result.model).keys() == {"Shape", "Flatten", "Softmax", "Reshape", "ReduceSum"}
    assert result.report.changed


def test_passes_see_the_new_opset():
    seen = []

    @burnish.node_pass("ReduceSum")
    def look(node, build):
        seen.append((build.opset, len(node.inputs)))

    converted(parse(AXES_AS_ATTRIBUTES, opset=11), opset=18, passes=[look])
    assert set(seen) == {(18, 2)}


def test_names_documentation_and_metadata_stay():
    model = parse(AXES_AS_ATTRIBUTES, opset=11)
    graph = model.graph
    for part in (model, graph, graph.input[0], graph.output[0], *graph.node):
        part.doc_string = "a note"
        part.metadata_props.add(key="origin", value="here")
    result = without_passes(model, opset=18).model
    nodes = {node.name: node for node in result.graph.node if node.name}
    assert {name: node.op_type for name, node in nodes.items()} == {"soft": "Softmax", "sum": "ReduceSum"}
    for part in (result, result.graph, *nodes.values()):
        assert (part.doc_string, part.metadata_props[0].value) == ("a note", "here")
    assert (result.graph.input, result.graph.output) == (graph.input, graph.output)


def test_nodes_may_be_out_of_order():
    model = parse(AXES_AS_ATTRIBUTES, opset=11)
    model.graph.node.reverse()
    assert opset(without_passes(model, opset=13).model) == 13


@pytest.mark.parametrize(("before", "target", "after"), [(3, 13, 7), (7, 21, 10), (7, 23, 11), (10, 9, 10)])
def test_the_ir_version_rises_as_far_as_the_opset_needs(before, target, after):
    inputs = "float[2] x, float[2] w" if before == 3 else "float[2] x"
    model = parse(f"g ({inputs}) => (float[2] y) {{ y = Add(x, w) }}", 8, before, w=normal(2))
    del model.opset_import[1:]
    result = converted(model, opset=target).model
    assert result.ir_version == after
    assert [port.name for port in result.graph.input] == ["x"]


def test_an_opset_too_old_for_onnxruntime_is_brought_up():
    text = """g (float[2, 3, 4] x, float[3] b) => (float[2, 12] y) {
        a = Add<broadcast = 1, axis = 1>(x, b)
        y = Reshape<shape = [2, 12]>(a)
    }"""
    x, b = normal(2, 3, 4), normal(3)
    result = converted(parse(text, 4, 3, b=b), opset=13, verify=False).model
    np.testing.assert_allclose(run(result, x=x)[0], (x + b[:, None]).reshape(2, 12))


def test_computed_and_outer_constants_become_attributes():
    text = """g (float[2, 3] x, bool c) => (float[2, 1] y) <int64 one = {1}, int64[1] flat = {-1}> {
        axes = Reshape(one, flat)
        y = If(c) <
            then_branch = yes () => (float[2, 1] p) { p = ReduceMean(x, axes) },
            else_branch = no () => (float[2, 1] q) { q = ReduceMax(x, flat) }
        >
    }"""
    assert operators(without_passes(parse(text, 18), opset=17).model).keys() == {
        "If",
        "ReduceMean",
        "ReduceMax",
    }


def test_what_the_converter_has_no_way_back_for_but_means_the_same():
    text = """g (float[2, 4] x) => (float[2, 1] y, float[2, 3] z, int64[2] s)
        <float two = {2}, int64[2] parts = {1, 3}, float[4] k = {1, 2, 3, 4}> {
        a = Identity(x)
        b = Pow(a, two)
        c = BatchNormalization<training_mode = 0>(b, k, k, k, k)
        y, z = Split<axis = 1>(c, parts)
        s = Shape<start = 0>(x)
    }"""
    assert len(without_passes(parse(text, 18), opset=13).model.graph.node) == 5


@pytest.mark.parametrize("target", [9, 13])
@pytest.mark.parametrize("bounds", ["start = 1", "end = -1", "start = -2, end = 9", "start = 2, end = 1"])
def test_part_of_a_shape_becomes_a_slice(bounds, target):
    text = f"g (float[a, b, c] x) => (int64[?] y, float[a, b, c] z) {{ y = Shape<{bounds}>(x)  z = Neg(x) }}"
    assert operators(without_passes(parse(text, 18), opset=target).model).keys() == {"Shape", "Slice", "Neg"}


RESHAPE = """g (float[n, 2, 3] x) => (float[?, ?] y) <int64[1] six = {6}> {
    n = Shape<end = 1>(x)
    shape = Concat<axis = 0>(%s)
    y = Reshape<allowzero = 1>(x, shape)
}"""


def test_allowzero_goes_only_where_it_makes_no_difference():
    result = without_passes(parse(RESHAPE % "n, six", 18), opset=13).model
    assert run(result, x=normal(0, 2, 3))[0].shape == (0, 6)
    with pytest.raises(burnish.ConversionError, match=r"Reshape.*allowzero"):
        burnish.optimize(parse(RESHAPE % "six, n", 18), opset=13)


def test_cast_like_becomes_cast():
    model = parse("g (int64[2] i, float[2] x) => (float[2] y) { a = Neg(x)  y = CastLike(i, a) }", 18)
    assert operators(without_passes(model, opset=13).model) == {"Cast": 1}


def test_sequences_optionals_sparse_weights_and_vendor_operators_pass():
    text = """g (seq(float[2]) xs, optional(float[2]) maybe) => (float[2] y, bool has) <int64 zero = {0}> {
        has = OptionalHasElement(maybe)
        same = Identity(xs)
        a = SequenceAt(same, zero)
        b = com.microsoft.Gelu(a)
        c = Softmax(b)
        y = Add(c, sparse)
    }"""
    model = parse(text, 16)
    values, indices = numpy_helper.from_array(normal(1), "sparse"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    result = burnish.optimize(model, opset=21, require_verified=True).model
    assert (opset(result), len(result.graph.sparse_initializer)) == (21, 1)


CALLS = """g (float[2, 3] x) => (float[2, 1] y) { a = local.Outer<k = 1>(x)  y = Neg(a) }
    <domain: "local", opset_import: ["": 12, "local": 1]> Outer <k> (v) => (z) {
        w = LeakyRelu<alpha = 0.5>(v)
        z = local.Inner<k: int = @k>(w)
    }
    <domain: "local", opset_import: ["": 12], doc_string: "sums"> Inner <k> (v) => (z) {
        u = %s
        z = ReduceSum<axes = [1]>(u)
    }"""


def test_functions_are_converted_and_stay_functions():
    result = without_passes(parse(CALLS % "Concat<axis: int = @k>(v, v)", 12), opset=18).model
    assert [(each.name, opset(each)) for each in result.functions] == [("Outer", 18), ("Inner", 18)]
    assert result.functions[1].doc_string == "sums"
    assert operators(result) == {"Outer": 1, "Neg": 1}


def test_functions_are_inlined_if_their_conversion_depends_on_the_caller():
    result = without_passes(parse(CALLS % "Softmax<axis: int = @k>(v)", 12), opset=18).model
    assert not result.functions
    assert list(operators(result)) == ["LeakyRelu", "Softmax", "ReduceSum", "Neg"]


def test_weights_never_reach_the_converter(monkeypatch):
    sizes, convert = [], adapter._convert
    monkeypatch.setattr(adapter, "_convert", lambda model, to: sizes.append(len(model)) or convert(model, to))
    converted(two_layers(), opset=9)
    assert 0 < max(sizes) < 1000


@pytest.mark.parametrize(
    ("node", "source", "target", "cause"),
    [
        ("Gelu(x)", 20, 17, "it first appears in opset 20"),
        ("Softmax<axis = 0>(x)", 13, 12, "last axis only"),
        ("ReduceMean(x, axes)", 18, 17, "must be constant"),
        ("Pow(x, axes)", 15, 11, "takes no int64"),
        ("Hardmax(x)", 13, 12, "has no rule"),
        ("NoSuchThing(x)", 13, 14, "opset 13 does not define it"),
    ],
)
def test_a_node_that_cannot_be_converted_is_named(node, source, target, cause):
    model = parse(f"g (float[2, 2] x, int64[1] axes) => (float[?, ?] y) {{ [culprit] y = {node} }}", source)
    op_type = model.graph.node[0].op_type
    with pytest.raises(
        burnish.ConversionError, match=f"{op_type} 'culprit' .* {source} to {target}: .*{cause}"
    ):
        burnish.optimize(model, opset=target, verify=False)


def test_a_node_that_is_cut_away_need_not_be_convertible():
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x)  y = Gelu(a) }", 20)
    assert operators(converted(model, opset=13, outputs=["a"]).model) == {"Relu": 1}


def test_an_opset_that_does_not_exist_is_wrong_usage():
    with pytest.raises(burnish.OptionError, match="no opset 999"):
        burnish.optimize(two_layers(), opset=999)


def test_a_model_without_standard_operators_gains_the_import():
    model = parse("g (float[1, 2] x) => (float[1, 2] y) { y = ai.onnx.ml.Binarizer(x) }")
    del model.opset_import[0]
    assert opset(converted(model, opset=onnx.defs.onnx_opset_version(), verify=False).model) > 20
