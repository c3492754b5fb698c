"""Small models to queue, and what a stored result must satisfy."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from blake3 import blake3

SAMPLES = Path(__file__).parent.parent / "models"


def tiny_model(offset=1.0):
    """y = relu(x) + offset, with an Identity to remove."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        tiny (float[batch, 4] x) => (float[batch, 4] y) <float offset = {{{float(offset)}}}> {{
            same = Identity(x)
            positive = Relu(same)
            y = Add(positive, offset)
        }}""").SerializeToString()


def write_models(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(tiny_model())
    return folder


def run_model(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)


def read_report(result):
    return json.loads(result.with_name(result.name + ".json").read_text())


def assert_matches_report(result):
    contents = read_report(result)["result"]
    files = [result, *(result.parent / name for name in contents["side_files"])]
    assert blake3(b"".join(file.read_bytes() for file in files)).hexdigest() == contents["digest"]


def assert_tiny_result(result, offset=1.0):
    assert_matches_report(result)
    assert [node.op_type for node in onnx.load(result).graph.node] == ["Relu", "Add"]
    x = np.array([[-1, 0, 1, 2]], np.float32)
    np.testing.assert_array_equal(run_model(result, x=x)[0], np.maximum(x, 0) + offset)


def read_summary(out, batch_id):
    """The stored summary, with its jobs by name."""
    summary = json.loads((out / "_batches" / batch_id / "summary.json").read_text())
    return summary | {"jobs": {job["name"]: job for job in summary["jobs"]}}


def dense_model(seed=0):
    """y = relu(x @ w), with a weight large enough to be quantized and to go to a side file."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        dense (float[batch, 64] x) => (float[batch, 64] y) {
            product = MatMul(x, w)
            y = Relu(product)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(dense_weight(seed), "w"))
    return model.SerializeToString()


def dense_weight(seed):
    return np.random.default_rng(seed).normal(size=(64, 64)).astype(np.float32) / 8


def assert_dense_result(result, seed=0, error=1e-5):
    assert_matches_report(result)
    x = np.random.default_rng(99).normal(size=(8, 64)).astype(np.float32)
    expected = np.maximum(x @ dense_weight(seed), 0)
    assert np.linalg.norm(run_model(result, x=x)[0] - expected) <= error * np.linalg.norm(expected)


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()
