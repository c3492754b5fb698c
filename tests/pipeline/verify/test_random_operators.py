import onnx
import pytest

import burnish
from burnish.pipeline.verify.verdict import Mismatch

RANDOM_LENGTH = """g (float[{size}] x, float[{size}] z) => (float[?, ?] y) <float half = {{0.5}}> {{
    {first}  noise = RandomUniformLike(a)  kept = Greater(noise, half)  places = NonZero(kept)
    where = Cast<to = 1>(places)  sum = Add(a, z)  mean = ReduceMean(sum)  y = Add(where, mean) }}"""
NOISY = """g (float[500] x) => (float[500] y) {{
    noise = RandomNormalLike<scale = {scale}>(x)  n = {sign}(x)  y = {mix}(n, noise) }}"""


@pytest.mark.parametrize("size", [500, "?"])
def test_random_lengths_are_compared_under_one_seed(check, size):
    original = RANDOM_LENGTH.format(first="i = Identity(x)  a = Abs(i)", size=size)
    assert check(original, RANDOM_LENGTH.format(first="a = Abs(x)", size=size)).status == "verified"


def test_random_operators_may_be_renamed(check):
    original = NOISY.format(scale=1.0, sign="Neg", mix="Add")
    assert check(original, original.replace("noise", "drawn")).status == "verified"


@pytest.mark.parametrize("scale", [1e-6, 100.0])
def test_a_pass_that_is_wrong_beside_noise_is_left_out(save, scale):
    @burnish.node_pass("Neg")
    def drop_sign(node, build):
        """Is wrong."""
        return node.inputs[0]

    model = onnx.load(save(NOISY.format(scale=scale, sign="Neg", mix="Add")))
    report = burnish.optimize(model, passes=[drop_sign]).report
    assert report.verification.status == "verified"
    assert "'drop_sign' was left out" in report.warnings[0]


def test_another_tool_may_draw_otherwise_but_no_more(save):
    original, other_draws, wrong = (
        save(NOISY.format(scale=0.01, sign=sign, mix=mix))
        for sign, mix in (("Neg", "Add"), ("Neg", "Sub"), ("Identity", "Add"))
    )
    doubtful = burnish.compare(original, other_draws)
    assert doubtful.status == "unverified"
    assert doubtful.reason.endswith("its random operators draw other numbers")
    assert burnish.compare(original, wrong).status == "mismatch"


def test_two_draws_that_were_merged_show(check):
    graph = "g (float[9] x) => (float[9] y) {{ a = RandomNormalLike(x)  b = {}  y = Add(a, b) }}"
    with pytest.raises(Mismatch):
        check(graph.format("RandomNormalLike(x)"), graph.format("Identity(a)"))


@pytest.mark.parametrize("wrong", ["shape = [4]", "shape = [3, 1]", "shape = [3], dtype = 11"])
def test_a_random_output_keeps_its_shape_and_type(check, wrong):
    graph = "g () => ({}[] y) {{ y = RandomNormal<{}>() }}"
    result = graph.format("double" if "dtype" in wrong else "float", wrong)
    with pytest.raises(Mismatch, match=r"output 'y' (has shape|is float64)"):
        check(graph.format("float", "shape = [3]"), result, foreign=True)
