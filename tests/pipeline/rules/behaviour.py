"""Running two models on the same seeded inputs."""

import numpy as np
import onnxruntime as ort
from onnx import helper


def session(model):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def feed_for(model, sizes):
    """`sizes` are given out to the dimension names in the order in which those appear."""
    rng, named, feed = np.random.default_rng(0), {}, {}
    for port in model.graph.input:
        tensor = port.type.tensor_type
        shape = [
            named.setdefault(dim.dim_param, sizes[len(named) % len(sizes)])
            if dim.dim_param
            else dim.dim_value
            for dim in tensor.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        numbers = 2 * rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feed[port.name] = np.asarray(numbers, dtype)
    return feed


def assert_alike(wanted, got):
    if isinstance(wanted, list):
        for one, other in zip(wanted, got, strict=True):
            assert_alike(one, other)
    elif isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
        tolerance = 1e-2 if wanted.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_equal(got, wanted, strict=True)


def compare(before, after, all_sizes):
    """Hold the result to the original wherever that runs, and return how often it did."""
    original, result, runs = session(before), None, 0
    for sizes in all_sizes:
        feed = feed_for(before, sizes)
        try:
            wanted = original.run(None, feed)
        except Exception:
            continue
        result = result or session(after)
        assert_alike(wanted, result.run(None, feed))
        runs += 1
    return runs
