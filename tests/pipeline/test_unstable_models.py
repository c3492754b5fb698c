"""Models that magnify rounding errors until no tolerance holds, as vocoders do."""

import numpy as np
import onnx
import pytest

import burnish
from tests.pipeline.samples import normal, operators, parse, run


def phases():
    """The scale can be folded into the layer, which changes the last bits of a huge angle."""
    text = """g (float[64, 64] x) => (float[64, 64] y) <float scale = {3.3e6}> {
        same = Identity(x)  shifted = Exp(same)  a = MatMul(shifted, w)  angle = Mul(a, scale)  y = Sin(angle)
    }"""
    return parse(text, w=normal(64, 64))


@burnish.node_pass("Exp")
def use_pow(node, build):
    return build.op("Pow", build.constant(np.e, np.float32), node.inputs[0])


def test_the_rewrites_that_round_are_left_out():
    assert "Mul" not in operators(burnish.optimize(phases(), verify=False).model)
    result, x = burnish.optimize(phases()), normal(64, 64, seed=1)
    assert result.report.verification.status == "verified"
    assert operators(result.model) == {"Exp": 1, "MatMul": 1, "Mul": 1, "Sin": 1}
    assert np.array_equal(run(result.model, x=x), run(phases(), x=x))
    assert "magnifies rounding errors" in result.report.warnings[0]


def test_a_result_that_still_differs_never_replaces_its_original(tmp_path):
    source = tmp_path / "voice.onnx"
    onnx.save(phases(), source)
    original = source.read_bytes()
    verification = burnish.optimize_file(source, tmp_path / "other.onnx", passes=[use_pow]).verification
    assert (verification.status, verification.differs) == ("unverified", True)
    with pytest.raises(burnish.ConversionError, match="differs"):
        burnish.optimize_file(source, source, passes=[use_pow])
    assert source.read_bytes() == original
