"""A seeded sample of the operator tests that ship with onnx, through `--opset` and `--fp16`."""

import random
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import burnish
from tests.pipeline.samples import run, without_passes


def sample(count):
    """Models with one input left and the others as weights, each with a feed on which onnxruntime runs it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    cases = [
        case for case in cases if not any(word in case.name for word in ("expanded", "training", "bernoulli"))
    ]
    for case in random.Random(0).sample(cases, count):
        model, (inputs, _) = onnx.load_from_string(case.model.SerializeToString()), case.data_sets[0]
        if (
            model.opset_import[0].version < 7
            or not inputs
            or not all(isinstance(each, np.ndarray | np.generic) for each in inputs)
        ):
            continue
        model.ir_version = max(model.ir_version, 4)
        for port, array in zip(model.graph.input[1:], inputs[1:], strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), port.name))
        del model.graph.input[1:]
        feed = {model.graph.input[0].name: np.asarray(inputs[0])}
        try:
            wanted = run(model, **feed)
        except Exception:  # onnxruntime's errors share no base class.
            continue
        if all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in wanted):
            yield case.name, model, feed, wanted


def assert_close(name, model, feed, wanted, tolerance):
    for got, expected in zip(run(model, **feed), wanted, strict=True):
        rtol = max(tolerance, 5e-3) if expected.dtype == np.float16 else tolerance
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol, rtol * scale, err_msg=name, strict=True)


def test_operators_keep_their_values_in_other_opsets_and_in_float16():
    # One test for both, since each test process would have to build the cases anew.
    tried = lowered = 0
    for name, model, feed, wanted in sample(160):
        assert_close(name, without_passes(model, fp16=True, verify=False).model, feed, wanted, 2e-2)
        tried += 1
        try:
            older = without_passes(model, opset=random.Random(name).choice([10, 12, 17]), verify=False).model
        except burnish.ConversionError:
            continue
        lowered += 1
        assert_close(name, older, feed, wanted, 1e-4)
        assert_close(name, without_passes(older, opset=21, verify=False).model, feed, wanted, 1e-4)
    assert tried > 60
    assert lowered > 0.8 * tried
