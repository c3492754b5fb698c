import shutil
import weakref
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from burnish.pipeline.options import Options
from burnish.pipeline.verify import runtime
from burnish.pipeline.verify.verifier import Mismatch, Subject, Verifier

MODELS = Path(__file__).parents[2] / "models"
EXPORTED = sorted((MODELS / "exported").glob("*.onnx"))
FLOAT = frozenset({onnx.TensorProto.FLOAT})
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


def float_types(path):
    return FLOAT | {onnx.TensorProto.FLOAT16} if "fp16" in path.name else FLOAT


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_exported_models_pass_when_fused_and_fail_when_broken(path, tmp_path, save, verifier_for):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(tmp_path / "fused.onnx")
    settings.log_severity_level = 4
    ort.InferenceSession(str(path), settings)
    verifier = verifier_for(path)
    verification = verifier.check(tmp_path / "fused.onnx", float_types(path))
    assert (verification.status, verification.runs) == ("verified", 2)

    broken = onnx.load(path)
    weights = [tensor for tensor in broken.graph.initializer if tensor.dims and tensor.dims[0] > 4]
    largest = max(weights, key=onnx.TensorProto.ByteSize)
    largest.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(largest)[::-1], largest.name))
    with pytest.raises(Mismatch, match="differs"):
        verifier.check(save(broken), float_types(path))


@pytest.mark.parametrize("name", ["llama_kv_dy", "bert_ts", "yolo_ts"])
def test_the_interface_alone_is_enough(name):
    path = MODELS / "exported" / f"{name}.onnx"
    skeleton = onnx.load(path)
    del skeleton.graph.node[:], skeleton.graph.initializer[:]
    assert Verifier(Subject(path, skeleton, frozenset()), Options(), None).check(path, FLOAT).runs == 2


@pytest.mark.parametrize("name", ["llama_kv_dy", "bert_ts", "yolo_ts"])
def test_names_are_not_needed(name, save, verifier_for):
    model = onnx.load(MODELS / "exported" / f"{name}.onnx")
    del model.graph.value_info[:]
    renamed = {port.name: f"input{index}" for index, port in enumerate(model.graph.input)}
    for node in model.graph.node:
        node.input[:] = [renamed.get(value, value) for value in node.input]
    for port in (*model.graph.input, *model.graph.output):
        port.name = renamed.get(port.name, port.name)
        for dim in port.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    path = save(model)
    assert verifier_for(path).check(path, FLOAT).runs == 2


def test_the_traps_verify_against_themselves(verifier_for):
    unverified = {
        path.stem
        for path in (MODELS / "traps").glob("*.onnx")
        if verifier_for(path, random=["y"] * ("random" in path.stem)).check(path, FLOAT).runs != 2
    }
    assert unverified == {"custom_domain_op"}


@pytest.mark.parametrize(
    ("graph", "versions", "reason"),
    [
        (RELU.replace("Relu", "vendor.Warp"), {}, "operator Warp of domain 'vendor'"),
        (RELU, {"ir_version": 99}, "IR version 99"),
        (RELU, {"opset": 99}, "opset 99"),
    ],
)
def test_what_onnxruntime_does_not_know_is_unverified(save, verifier_for, capfd, graph, versions, reason):
    path = save(graph, **versions)
    verification = verifier_for(path).check(path, FLOAT)
    assert verification.status == "unverified"
    assert verification.reason.endswith(reason)
    assert capfd.readouterr() == ("", "")


def test_an_unknown_opset_is_a_fault_unless_it_was_asked_for(save, verifier_for):
    original, result = save(RELU), save(RELU, opset=99)
    assert verifier_for(original, opset=99).check(result, FLOAT).status == "unverified"
    with pytest.raises(Mismatch, match="opset 99"):
        verifier_for(original).check(result, FLOAT)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (RELU.replace("Relu", "Abs"), r"'x' \[5\]\), output 'y' differs in \d of 5 elements.*off by"),
        (RELU.replace("(x)", "(nowhere)"), "cannot be run"),
        (RELU.replace("[n]", "[5]"), "cannot be run"),
        (RELU.replace("y", "z"), "'y' is missing"),
        ("g (float[n] x) => (double[n] y) { r = Relu(x)  y = Cast<to = 11>(r) }", "is float64, not float32"),
    ],
)
def test_a_mismatch_says_what_differs(check, result, message):
    with pytest.raises(Mismatch, match=message):
        check(RELU, result)


def test_a_result_that_never_ends_is_a_mismatch(save, verifier_for, monkeypatch):
    endless = """g (float[n] x) => (float[n] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
            d = Identity(c)  w = Relu(v) }> }"""
    verifier = verifier_for(save(RELU))
    verifier.check(save(RELU), FLOAT)
    monkeypatch.setattr(runtime, "RUN_SECONDS", 0.1)
    with pytest.raises(Mismatch, match="took more than"):
        verifier.check(save(endless), FLOAT)


def test_the_original_is_loaded_once_and_one_model_at_a_time(save, verifier_for, monkeypatch):
    loaded, alive = [], weakref.WeakSet()

    class Watched(ort.InferenceSession):
        def __init__(self, path, *arguments, **keywords):
            assert not alive
            super().__init__(path, *arguments, **keywords)
            loaded.append(Path(path))
            alive.add(self)

    monkeypatch.setattr(ort, "InferenceSession", Watched)
    original, wrong, right = save(RELU), save(RELU.replace("[n]", "[5]")), save(RELU)
    verifier = verifier_for(original)
    with pytest.raises(Mismatch) as kept:
        verifier.check(wrong, FLOAT)
    assert verifier.check(right, FLOAT).status == "verified", kept
    assert loaded == [original, wrong, right]


@pytest.mark.parametrize("random", [False, True])
def test_a_snapshot_of_links_verifies(tmp_path, verifier_for, random):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    for blob, name in enumerate(["external_weights.onnx", "external_weights.data"]):
        shutil.copy(MODELS / "traps" / name, tmp_path / "blobs" / str(blob))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    verifier = verifier_for(tmp_path / "snapshot" / "external_weights.onnx", random=["y"] * random)
    verification = verifier.check(MODELS / "traps" / "external_weights.onnx", FLOAT)
    assert verification.status == "verified", verification.reason


RANDOM_LENGTH = """g (float[{size}] x, float[{other}] z) => (float[?, ?] y) <float half = {{0.5}}> {{
    {first}  noise = RandomUniformLike(a)  kept = Greater(noise, half)  places = NonZero(kept)
    where = Cast<to = 1>(places)  sum = Add(a, z)  mean = ReduceMean(sum)  y = {last}(where, mean) }}"""


@pytest.mark.parametrize("sizes", [{"size": 500, "other": 500}, {"size": "?", "other": "?"}])
def test_random_lengths_are_compared_under_one_seed(check, sizes):
    original = RANDOM_LENGTH.format(first="i = Identity(x)  a = Abs(i)", last="Add", **sizes)
    result = RANDOM_LENGTH.format(first="a = Abs(x)", last="Add", **sizes)
    assert check(original, result, random=["y"]).status == "verified"


def test_other_random_values_are_a_doubt_and_no_mismatch(check):
    parts = {"first": "a = Abs(x)", "size": 500, "other": 500}
    original, result = (RANDOM_LENGTH.format(last=last, **parts) for last in ("Add", "Mul"))
    verification = check(original, result, random=["y"])
    assert verification.status == "unverified"
    assert "same seed" in verification.reason


@pytest.mark.parametrize("wrong", ["shape = [4]", "shape = [3, 1]", "shape = [3], dtype = 11"])
def test_a_random_output_keeps_its_shape_and_type(check, wrong):
    graph = "g () => ({}[] y) {{ y = RandomNormal<{}>() }}"
    result = graph.format("double" if "dtype" in wrong else "float", wrong)
    with pytest.raises(Mismatch, match=r"output 'y' (has shape|is float64)"):
        check(graph.format("float", "shape = [3]"), result, random=["y"])
