"""Small models that once went wrong, each judged on inputs that the verifier never sees.

`tests/models/faults/cases.json` says why each is there and what its result must satisfy.
"""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import burnish
from tests.pipeline.samples import MODELS, operators, run

FOLDER = MODELS / "faults"
CASES = json.loads((FOLDER / "cases.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right_and_verified(name, tmp_path):
    case, model = CASES[name], onnx.load(FOLDER / f"{name}.onnx")
    feed, options = dict(np.load(FOLDER / f"{name}.0.npz")), case.get("options", {})
    try:
        result = burnish.optimize(model, **options)
    except burnish.ConversionError:
        if case.get("may_refuse"):
            return
        raise

    assert result.report.verification.status == "verified" or case.get("unverified")
    if not case.get("by_verifier"):
        assert not [warning for warning in result.report.warnings if "left out" in warning]
    if not case.get("unchecked"):
        onnx.checker.check_model(result.model, full_check=True)
    assert [port.name for port in result.model.graph.input] == [port.name for port in model.graph.input]
    assert_structure(result.model, case)
    if wanted := case.get("keeps_kernels"):
        assert set(wanted) <= set(kernels(result.model, tmp_path))
    if "outputs" in options:
        model.graph.ClearField("output")
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, options["outputs"]))
    assert_same_outputs(model, result.model, feed, case)


def assert_structure(model, case):
    graph, counts = model.graph, operators(model)
    assert counts.total() - counts["Constant"] <= case.get("max_nodes", counts.total())
    if case.get("own_quantized_weights"):
        reads = Counter(
            node.input[0] for node in graph.node if node.op_type.lower().endswith("quantizelinear")
        )
        assert all(reads[weight.name] <= 1 for weight in graph.initializer if len(weight.dims) > 1)
    if case.get("named_nodes"):
        assert all(node.name and node.metadata_props for node in graph.node)
    if case.get("annotated"):
        annotated = {value.name for value in (*graph.value_info, *graph.output)}
        assert {name for node in graph.node for name in node.output} <= annotated


def kernels(model, folder):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(folder / "loaded.onnx")
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    ort.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return operators(onnx.load(settings.optimized_model_filepath))


def assert_same_outputs(original, result, feed, case):
    # onnx's reference evaluator has real float16 arithmetic, and the newest opsets.
    wanted, got = (
        ReferenceEvaluator(model).run(None, feed) if case.get("reference") else run(model, **feed)
        for model in (original, result)
    )
    tolerance = case.get("tolerance", 1e-3)
    for port, expected, actual in zip(result.graph.output, wanted, got, strict=True):
        if isinstance(expected, np.ndarray):
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
            allowed = tolerance if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual, expected, allowed, allowed * scale, strict=True)
            for dim, size in zip(port.type.tensor_type.shape.dim, actual.shape, strict=False):
                assert not dim.HasField("dim_value") or dim.dim_value in (-1, size)
