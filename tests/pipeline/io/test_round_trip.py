"""What burnish has no opinion on comes out as it went in."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import burnish
from burnish.pipeline.io.wire import fields as wire
from tests.pipeline.samples import converted, normal, operators, parse, run, two_layers, without_passes

EVERY_REQUEST = pytest.mark.parametrize(
    "options", [{}, {"external_data": True, "order": "bfs"}, {"opset": 23, "fp16": True}], ids=str
)


@EVERY_REQUEST
def test_fields_of_a_future_onnx_pass_through(options):
    model = two_layers()
    graph = model.graph
    parts = [model, graph, graph.node[0], graph.input[0], graph.output[0], model.opset_import[0]]
    parts += [] if "fp16" in options else [graph.initializer[0]]
    marks = [wire.field(wire.tag(900), f"mark {number}".encode()) for number in range(len(parts))]
    for part, mark in zip(parts, marks, strict=True):
        part.MergeFromString(mark)
    result = converted(model, **options).model
    # A Cast that float16 adds is labelled after the node that it serves.
    for node in result.graph.node:
        if node.op_type == "Cast":
            node.DiscardUnknownFields()
    encoded = result.SerializeToString()
    assert [encoded.count(mark) for mark in marks] == [1] * len(marks)


@EVERY_REQUEST
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.int4,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        np.float16,
        np.complex64,
        np.uint64,
        np.bool_,
    ],
    ids=lambda dtype: dtype.__name__,
)
def test_weights_of_any_type_and_encoding_keep_their_elements(dtype, raw, options):
    array = (np.arange(4099) % 7).astype(dtype)
    elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    model = parse("g (float[2] x) => (float[2] y) { a = Identity(x)  y = vendor.Use(a, w) }", 21)
    weight = (
        numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", elem_type, array.shape, array)
    )
    model.graph.initializer.append(weight)
    [stored] = converted(model, verify=False, **options).model.graph.initializer
    assert (stored.data_type, numpy_helper.to_array(stored).tobytes()) == (elem_type, array.tobytes())


@EVERY_REQUEST
def test_int4_weights_under_dequantize_linear(options):
    text = """g (float[2, 64] x) => (float[2, 64] y) <float step = {0.1}> {
        w = DequantizeLinear(packed, step)
        y = MatMul(x, w)
    }"""
    model = parse(text, 21, packed=(normal(64, 64) * 2).clip(-8, 7).astype(ml_dtypes.int4))
    casts = {"Cast": 2} if options.get("fp16") else {}
    assert operators(converted(model, **options).model) == {"DequantizeLinear": 1, "MatMul": 1, **casts}


@EVERY_REQUEST
def test_strings(options):
    words = np.array([f"wörd {number}" for number in range(500)], object)
    text = """g (int64[n] i) => (string[n] y, string[2] z) {
        y = Gather(words, i)
        z = Constant<value_strings = ["a", ""]>()
    }"""
    model = converted(parse(text, words=words), **options).model
    assert [each.tolist() for each in run(model, i=np.array([7]))] == [["wörd 7"], ["a", ""]]


@EVERY_REQUEST
def test_sequences_optionals_and_maps_in_the_interface(options):
    text = """g (seq(float[2]) xs, optional(float[2]) maybe, map(string, float) counts)
        => (seq(float[2]) same, bool has, float[1, 2] row, seq(map(int64, float)) scores) {
        same = Identity(xs)
        has = OptionalHasElement(maybe)
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(row)
    }"""
    model = parse(text, 18)
    result = burnish.optimize(model, require_verified=True, **options).model
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


@EVERY_REQUEST
@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_weights(as_node, options):
    model = parse("g (float[4] x) => (float[4] y) { a = Identity(x)  y = Add(a, w) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.array([2]))
    sparse = helper.make_sparse_tensor(values, indices, [4])
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    result = burnish.optimize(model, require_verified=True, **options).model
    assert run(result, x=np.ones(4, np.float32))[0].tolist() == [1, 1, 6, 1]


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"external_data": True}], ids=str)
def test_ir_version_3_keeps_listing_its_weights_as_inputs(options):
    text = "g (float[2, 64] x, float[64, 64] w) => (float[2, 64] y) { t = Transpose(w)  y = MatMul(x, t) }"
    model = parse(text, 8, 3, w=normal(64, 64))
    del model.opset_import[1:]
    result = converted(model, **options).model
    assert (result.ir_version, operators(result)["Transpose"]) == (3, 0)
    assert [port.name for port in result.graph.input] == ["x", result.graph.initializer[0].name]


def test_the_standard_domain_may_be_spelled_out():
    model = two_layers()
    for part in (model.opset_import[0], *model.graph.node):
        part.domain = "ai.onnx"
    result = burnish.optimize(model, opset=21, fp16=True, verify=False)
    assert result.report.result.operators == {"Cast": 2, "MatMul": 2, "Relu": 1}
    assert result.model.opset_import[0].version == 21


def with_training():
    model = two_layers()
    algorithm = helper.make_graph([helper.make_node("Neg", ["b"], ["loss"])], "step", [], [])
    algorithm.output.append(helper.make_tensor_value_info("loss", TensorProto.FLOAT, None))
    model.training_info.add().algorithm.CopyFrom(algorithm)
    return model


def test_a_model_with_training_graphs_is_left_as_it_is():
    model = with_training()
    result = burnish.optimize(model)
    assert (result.model.graph.node, result.model.training_info) == (model.graph.node, model.training_info)
    assert "training graphs" in result.report.warnings[0]


@pytest.mark.parametrize("options", [{"opset": 21}, {"fp16": True}, {"outputs": ["a"]}], ids=str)
def test_a_request_that_would_break_training_graphs_fails(options):
    with pytest.raises(burnish.ConversionError, match="training graphs"):
        burnish.optimize(with_training(), **options)


def test_names_that_are_long_or_not_ascii():
    model, name = two_layers(), "名前/é \n" * 40
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = model.graph.node[2].name = name
    assert without_passes(model).model.graph.node == model.graph.node


def test_a_graph_without_nodes():
    model = parse("g (float[2] x) => (float[2] x, float[2] w) {}", w=normal(2))
    assert onnx.printer.to_text(converted(model, fp16=True).model) == onnx.printer.to_text(model)


def test_quantized_layers_keep_their_own_weights_from_equal_constant_nodes():
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float scale = {0.1}> {
        first = Constant<value = int8[2, 2] {1, 2, 3, 4}>()
        second = Constant<value = int8[2, 2] {1, 2, 3, 4}>()
        v = DequantizeLinear(first, scale)
        w = DequantizeLinear(second, scale)
        h = MatMul(x, v)
        y = MatMul(h, w)
    }""")
    nodes = burnish.optimize(model).model.graph.node
    assert [node.input[0] for node in nodes if node.op_type == "DequantizeLinear"] == ["first", "second"]
