"""The operator tests that ship with onnx, each as it is and with its inputs as initializers."""

import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import burnish
from tests.pipeline.rules.behaviour import session


def _cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        return collect_testcases()


def as_it_is(model, feed):
    return model, feed


def with_initializers(model, feed):
    """Sequences and optionals cannot be initializers, so they stay inputs."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fixed.graph.ClearField("input")
    fixed.ir_version = max(model.ir_version, 4)
    for port in model.graph.input:
        if port.type.HasField("tensor_type"):
            fixed.graph.initializer.append(numpy_helper.from_array(feed[port.name], port.name))
        else:
            fixed.graph.input.append(port)
    return fixed, {port.name: feed[port.name] for port in fixed.graph.input}


def _plain(data):
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic | int | float) else data


def _assert_expected(got, wanted, case):
    if isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            _assert_expected(one, _plain(other), case)
    elif wanted is not None and wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=wanted is None or wanted.dtype.kind not in "OU")


def _fault(model, feed, expected, case):
    """Why a model does not give the expected outputs in onnxruntime, or None if it does."""
    try:
        _assert_expected(session(model).run(None, feed), expected, case)
    except Exception as error:  # onnxruntime's errors share no base class.
        return error
    return None


def _is_the_operator(result, feed, case, cases):
    """Whether a function body that was fused again gives what onnxruntime gives for the operator itself.

    In float16, that kernel can be one rounding further from the expected outputs than the body is.
    """
    name, is_body, _ = case.name.partition("_expanded")
    whole = next((each.model for each in cases if is_body and each.name == name), None)
    if whole is None or [node.op_type for node in result.graph.node] != [whole.graph.node[0].op_type]:
        return False
    inputs = {
        port.name: _plain(data) for port, data in zip(whole.graph.input, case.data_sets[0][0], strict=True)
    }
    return _fault(result, feed, session(whole).run(None, inputs), case) is None


def test_results_give_the_expected_outputs_wherever_the_originals_do():
    # One test for both variants, since each test process would have to build the cases anew.
    cases = _cases()
    _check(cases, as_it_is)
    _check(cases, with_initializers)


def _check(cases, variant):
    faults, changed, right = {}, 0, 0
    for case in cases:
        inputs, expected = case.data_sets[0]
        names = [port.name for port in case.model.graph.input]
        model, feed = variant(case.model, dict(zip(names, map(_plain, inputs), strict=True)))
        try:
            result = burnish.optimize(model, verify=False)
        except Exception as error:
            faults[case.name] = error
            continue
        changed += result.report.changed
        if (fault := _fault(result.model, feed, expected, case)) is None:
            right += 1
        elif _fault(model, feed, expected, case) is None and not _is_the_operator(
            result.model, feed, case, cases
        ):
            faults[case.name] = fault
    print(f"{len(cases)} cases: {changed} changed, {right} right in onnxruntime, {len(faults)} faults")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    assert changed > len(cases) // 5
    assert right > len(cases) // 2
