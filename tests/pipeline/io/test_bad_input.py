import json
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import burnish
from burnish.pipeline import limits
from burnish.pipeline.driver.local_files import convert_file
from burnish.pipeline.driver.overview import overview
from burnish.pipeline.options import Options
from tests.pipeline.samples import MODELS, files_in, normal, operators, parse, two_layers
from tests.pipeline.sorts import sort_file

pytestmark = pytest.mark.timeout(60)
INVALID = json.loads((MODELS / "invalid" / "cases.json").read_text())


@pytest.fixture(params=["convert", "sort", "inspect"])
def refusal(request, tmp_path):
    """The message with which a job refuses a file, a model or some bytes."""
    jobs = {"convert": convert_file, "sort": sort_file, "inspect": lambda source, *_: overview(source)}

    def refuse(source):
        if isinstance(source, bytes | onnx.ModelProto):
            content, source = source, tmp_path / "model.onnx"
            source.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        before = files_in(tmp_path)
        with pytest.raises(burnish.BadInputError) as caught:
            jobs[request.param](source, tmp_path / "out" / "model.onnx", Options())
        assert files_in(tmp_path) == before
        assert str(caught.value).startswith(f"{source.name}: ")
        return str(caught.value).removeprefix(source.name)

    return refuse


@pytest.mark.parametrize("path", sorted((MODELS / "invalid").glob("*.onnx")), ids=lambda path: path.stem)
def test_each_invalid_sample_is_refused_with_its_cause(path, refusal):
    message = refusal(path).lower()
    for words in INVALID[path.stem]["must_name"]:
        assert any(word in message for word in words)


def test_a_pytorch_archive_is_recognized(refusal, tmp_path):
    with zipfile.ZipFile(tmp_path / "weights.onnx", "w") as archive:
        archive.writestr("weights/data.pkl", pickle.dumps({}, 2))
    assert "PyTorch file" in refusal(tmp_path / "weights.onnx")


def safetensors(header_bytes):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).ljust(header_bytes)
    return struct.pack("<Q", header_bytes) + header.encode() + bytes(4)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite"),
        (safetensors(64), "safetensors"),
        (safetensors(0x280), "safetensors"),
        (b"GGUF\x03\0\0\0" + bytes(40), "GGUF"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
        (b'<ir_version: 8, opset_import: ["": 17]> g () => () {}', "text form"),
        (b'{"error": "not found"}', "JSON"),
        (onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), "holds 0 graphs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(content, named, refusal):
    assert named in refusal(content)


def test_a_missing_file_and_a_folder(refusal, tmp_path):
    assert "no such file" in refusal(tmp_path / "nothing.onnx")
    assert "folder" in refusal(tmp_path)


def test_a_file_past_protobufs_limit_is_refused_unread(refusal, tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2**31)
    assert "limit of 2 GiB" in refusal(tmp_path / "huge.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(x)  y = Neg(x)", "'y' is defined more than once"),
        ("z = Relu(x)", "outputs name the value 'y'"),
        ("y = Relu(y)", "cycle: Relu 'y' -> Relu 'y'"),
        ("y = If(x) <then_branch = a () => (float p) { p = Neg(lost) }>", "reads the value 'lost'"),
        ("y = If(x) <then_branch = a () => (float p) { p = Neg(y) }>", "cycle"),
    ],
)
def test_a_broken_graph_is_refused(body, cause, refusal):
    assert cause in refusal(parse(f"g (float x) => (float y) {{ {body} }}"))


@pytest.mark.parametrize(
    "weight",
    [
        TensorProto(dims=[10**12], data_type=TensorProto.FLOAT, raw_data=bytes(4)),
        TensorProto(dims=[3], data_type=TensorProto.INT64, int64_data=[1]),
        TensorProto(dims=[3], data_type=TensorProto.BFLOAT16, raw_data=bytes(4)),
        TensorProto(dims=[5], data_type=TensorProto.INT4, raw_data=bytes(2)),
        TensorProto(dims=[-1], data_type=TensorProto.FLOAT),
    ],
    ids=lambda weight: TensorProto.DataType.Name(weight.data_type),
)
def test_a_weight_must_hold_what_its_shape_says(weight):
    model = two_layers()
    model.graph.initializer[0].CopyFrom(weight)
    model.graph.initializer[0].name = "w1"
    with pytest.raises(burnish.BadInputError, match="the weight 'w1'"):
        burnish.optimize(model)


def nested_ifs(depth):
    body = "y0 = Neg(x)"
    for level in range(1, depth + 1):
        then_branch = f"t () => (float y{level - 1}) {{ {body} }}"
        other = f"e () => (float z{level}) {{ z{level} = Abs(x) }}"
        body = f"y{level} = If(c) <then_branch = {then_branch}, else_branch = {other}>"
    return parse(f"g (float x, bool c) => (float y{depth}) {{ {body} }}")


def test_subgraphs_nest_up_to_the_limit():
    result = burnish.optimize(
        nested_ifs(limits.MAX_SUBGRAPH_DEPTH), opset=21, fp16=True, require_verified=True
    )
    assert "Neg" in operators(result.model)


def test_subgraphs_past_the_limit_are_refused(refusal):
    assert f"more than {limits.MAX_SUBGRAPH_DEPTH} deep" in refusal(nested_ifs(limits.MAX_SUBGRAPH_DEPTH + 1))


def calling(bodies):
    model = parse("g (float x) => (float y) { y = local.F0(x) }")
    for number, callees in enumerate(bodies):
        calls = [
            helper.make_node(f"F{to}", [f"v{i}"], [f"v{i + 1}"], domain="local")
            for i, to in enumerate(callees)
        ]
        nodes = [*calls, helper.make_node("Neg", [f"v{len(calls)}"], ["out"])]
        model.functions.append(
            helper.make_function("local", f"F{number}", ["v0"], ["out"], nodes, model.opset_import)
        )
    return model


def chain(length, calls_each=1):
    return calling([*([number] * calls_each for number in range(1, length)), []])


def test_functions_call_one_another_up_to_the_limit():
    assert not burnish.optimize(chain(limits.MAX_FUNCTION_DEPTH), fp16=True, verify=False).model.functions


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (calling([[0]]), "recursive: 'F0' -> 'F0'"),
        (calling([[1], [2], [1]]), "recursive: 'F1' -> 'F2' -> 'F1'"),
        (chain(limits.MAX_FUNCTION_DEPTH + 1), f"more than {limits.MAX_FUNCTION_DEPTH} deep"),
        (chain(2000), f"more than {limits.MAX_FUNCTION_DEPTH} deep"),
        (chain(50, calls_each=2), f"limit of {limits.MAX_EXPANDED_NODES:,} nodes"),
    ],
    ids=["itself", "each other", "just too deep", "far too deep", "doubling"],
)
def test_functions_past_the_limits_are_refused(model, cause, refusal):
    assert cause in refusal(model)


def test_a_constant_too_large_to_fold_is_left_alone():
    text = """g (float x) => (float y) <int64[2] shape = {1000000, 1000000}> {
        huge = ConstantOfShape(shape)
        rows = Sin(huge)
        total = ReduceMax<keepdims = 0>(rows)
        y = Add(x, total)
    }"""
    assert burnish.optimize(parse(text), verify=False).report.result.bytes < 1000


@pytest.mark.parametrize(("length", "is_folded"), [(4, True), (1000, False)])
def test_a_node_too_slow_to_fold_is_left_alone(length, is_folded):
    text = """g (float x) => (float y) {
        total = Einsum<equation = "a,b,c,d->">(v, v, v, v)
        y = Add(x, total)
    }"""
    result = burnish.optimize(parse(text, v=normal(length)), verify=False)
    assert ("Einsum" not in operators(result.model)) == is_folded


def test_an_endless_loop_over_constants_is_left_alone():
    text = """g () => (float y) <bool forever = {1}, float one = {1}> {
        y = Loop("", forever, one) <body = b (int64 i, bool on, float sum) => (bool go, float next) {
            go = Identity(on)
            next = Add(sum, one)
        }>
    }"""
    assert "Loop" in operators(burnish.optimize(parse(text), verify=False).model)
