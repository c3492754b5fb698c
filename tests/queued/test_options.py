"""Each conversion option through the queue, with its result run in onnxruntime."""

import hashlib
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from burnish.pipeline.options import Options
from tests.queued.models import SAMPLES, assert_matches_report, read_report, read_summary, run_model

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
WEIGHT = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32) / 8
HIDDEN = np.maximum(X @ WEIGHT, 0)
Y = np.tanh(HIDDEN) + np.abs(X) + 3


def source_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 32] x, float scale) => (float[batch, 32] y)
        <float scale = {1.5}, float two = {2.0}> {
            same = Identity(x)
            product = MatMul(same, weight)
            hidden = Relu(product)
            squashed = Tanh(hidden)
            size = Abs(x)
            shift = Mul(scale, two)
            sum = Add(squashed, size)
            y = Add(sum, shift)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "weight"))
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]


def input_shape(model):
    return [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]


@pytest.fixture
def convert(staffed):
    """Converts the model with these options, checks its outputs, and returns it with its report."""
    onnx.save(source_model(), staffed.models / "net.onnx")

    def convert(expected=Y, tolerance=1e-5, **options):
        batch = staffed.submit(**options)
        assert batch.wait(90).succeeded, read_summary(staffed.out, batch.id)["jobs"]["net.onnx"]["cause"]
        result = staffed.out / "net.onnx"
        assert_matches_report(result)
        np.testing.assert_allclose(run_model(result, x=X)[0], expected, atol=tolerance)
        report = read_report(result)
        assert Options(**report["options"]) == Options(**options).without_folders()
        return onnx.load(result), report

    return convert


def test_by_default_it_is_optimized_and_verified(convert):
    model, report = convert()
    assert "Identity" not in operators(model) and "Mul" in operators(model)
    assert input_shape(model) == ["batch", 32]
    assert report["verification"]["status"] == "verified"


def test_no_verify(convert):
    assert convert(verify=False)[1]["verification"]["status"] == "unverified"


def test_verify_inputs(convert, staffed, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=X)
    assert convert(verify_inputs=str(tmp_path / "inputs.npz"))[1]["verification"]["status"] == "verified"
    np.savez(tmp_path / "misfit.npz", x=X[:, :5])
    batch = staffed.submit(verify_inputs=tmp_path / "misfit.npz")
    assert batch.wait(90).failed == 1
    assert "misfit.npz" in read_summary(staffed.out, batch.id)["jobs"]["net.onnx"]["cause"]


def test_tolerances(convert):
    verification = convert(rtol=0.25, atol=0.125)[1]["verification"]
    assert (verification["rtol"], verification["atol"]) == (0.25, 0.125)


def test_require_verified(convert, staffed):
    convert(require_verified=True)
    vendor = shutil.copy(SAMPLES / "traps" / "custom_domain_op.onnx", staffed.folder / "vendor.onnx")
    assert staffed.submit(vendor, require_verified=True).wait(90).failed == 1
    assert not (staffed.out / vendor.name).exists()
    assert staffed.submit(vendor).wait(90).unverified == 1


@pytest.mark.parametrize("pins", [{"input_shapes": {"x": (2, 32)}}, {"dims": {"batch": 2}}])
def test_pinned_sizes(convert, pins):
    assert input_shape(convert(**pins)[0]) == [2, 32]


@pytest.mark.parametrize("opset", [14, 21])
def test_opset(convert, opset):
    assert [(each.domain, each.version) for each in convert(opset=opset)[0].opset_import] == [("", opset)]


def test_fp16(convert):
    model, _ = convert(fp16=True, tolerance=0.02)
    assert max(model.graph.initializer, key=lambda weight: len(weight.dims)).data_type == TensorProto.FLOAT16
    assert model.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT


def test_outputs(convert):
    assert operators(convert(outputs=["hidden"], expected=HIDDEN)[0]) == ["MatMul", "Relu"]


def test_freeze_initializers(convert):
    model, _ = convert(freeze_initializers=True)
    assert [each.name for each in model.graph.input] == ["x"] and "Mul" not in operators(model)


def test_order(convert):
    kept, by_level = (operators(convert(order=order)[0]) for order in ("keep", "bfs"))
    assert kept.index("Abs") > kept.index("Tanh") and by_level.index("Abs") < by_level.index("Relu")
    assert operators(convert(order="dfs")[0])[:3] == ["MatMul", "Relu", "Tanh"]


def test_explain_skip_and_only(convert):
    rewrites = convert(explain=True)[1]["explanation"]
    [culprit] = {rewrite["pass_name"] for rewrite in rewrites if "identity" in str(rewrite).lower()}
    assert "Identity" in operators(convert(skip=[culprit])[0])
    model, _ = convert(only=[culprit], freeze_initializers=True)
    assert "Identity" not in operators(model) and "Mul" in operators(model)


def test_external_data(convert):
    assert len(convert(external_data=True)[1]["result"]["side_files"]) == 1


def test_sort_only_takes_models_and_edge_lists_but_not_a_models_inputs(staffed):
    model = source_model()
    model.graph.node.reverse()
    onnx.save(model, staffed.models / "net.onnx")
    np.savez(staffed.models / "net.0.npz", x=X)
    np.savez(staffed.models / "edges.0.npz", src=[2, 1], dst=[1, 0], num_nodes=4)

    ended = staffed.submit(sort_only=True).wait(90)

    assert (ended.total, ended.done) == (2, 2)
    result = onnx.load(staffed.out / "net.onnx")
    onnx.checker.check_model(result)
    assert sorted(operators(result)) == sorted(operators(model))
    np.testing.assert_allclose(run_model(staffed.out / "net.onnx", x=X)[0], Y, atol=1e-5)
    with np.load(staffed.out / "edges.0.npz") as edges:
        assert (edges["order"].tolist(), edges["levels"].tolist()) == ([2, 3, 1, 0], [2, 1, 0, 0])
    assert staffed.submit(sort_only=True).wait(90).skipped == 2


def test_a_hugging_face_snapshot_of_links(staffed):
    blobs, snapshot = staffed.models / "blobs", staffed.models / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name in ("external_weights.onnx", "external_weights.data"):
        blob = hashlib.sha1(name.encode()).hexdigest()
        shutil.copy(SAMPLES / "traps" / name, blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert staffed.submit(snapshot.parent).wait(90).verified == 1
    assert_matches_report(staffed.out / "onnx" / "external_weights.onnx")
