from functools import partial

import numpy as np
import pytest

from burnish.pipeline.options import Options
from burnish.pipeline.verify.compare import Comparer, Kind
from burnish.pipeline.verify.tolerance import choose_tolerance
from burnish.pipeline.verify.verdict import Mismatch


def difference(wanted, got, all_double=False, **options):
    tolerances = partial(choose_tolerance, options=Options(**options), all_double=all_double, float16=False)
    return Comparer(tolerances).difference(wanted, got)


def kind(*arguments, **options):
    return difference(*arguments, **options).kind or None


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("wanted", "got", "expected"),
    [
        (floats(np.nan, np.inf, 1), floats(np.nan, np.inf, 1), None),
        (floats(1, 2), floats(1, np.nan), Kind.NOT_FINITE),
        (floats(1, np.nan), floats(1, 2), Kind.NOT_FINITE),
        (floats(np.inf), floats(3e38), Kind.NOT_FINITE),
        (floats(np.inf), floats(-np.inf), Kind.NOT_FINITE),
        (floats(0, 0), floats(0, 1e-6), Kind.VALUE),
        (floats(1e6, -2e6, 0.01), floats(1e6, -2e6, 0.2), None),
        (floats(1e-9, 2e-9), floats(1e-9, 2.1e-9), Kind.VALUE),
        (floats(-1e9, -1e9, -1e9, 1), floats(-1e9, -1e9, -1e9, 1.01), Kind.VALUE),
        (floats(600, 1e-3, 0.5), floats(600, 1e-3, 0.6), Kind.VALUE),
        (floats(-1e6, -2e6, 0), floats(-1e6, -2e6, 0.01), None),
        (floats(1, 1), floats(1), Kind.SIZE),
        (floats(1), floats([1]), Kind.TYPE),
        (floats(1), np.ones(1), Kind.TYPE),
        (floats(1), None, Kind.TYPE),
        (np.array(2**62), np.array(2**62 + 1), Kind.EXACT),
        (np.array(["a"], object), np.array(["b"], object), Kind.EXACT),
        ([floats(1)], [floats(1), floats(1)], Kind.SIZE),
        ([{"a": 0.5, "b": 1.0}], [{"b": 1.0, "a": 0.5000001}], None),
        ([{"a": 0.5}], [{"a": 0.6}], Kind.VALUE),
        ([{"a": 0.5}], [{"b": 0.5}], Kind.TYPE),
    ],
)
def test_what_counts_as_a_difference(wanted, got, expected):
    assert kind(wanted, got) == expected


def test_tolerances_are_tight_unless_they_are_set():
    wanted, got = floats(1, 2), floats(1.001, 2)
    assert kind(wanted, got) == Kind.VALUE
    assert kind(wanted, got, rtol=0.01) is None
    assert kind(wanted, got, rtol=0, atol=0.01) is None
    assert kind(wanted, floats(1.00001, 2), rtol=0, atol=0) == Kind.VALUE
    assert kind(np.ones(1), np.ones(1) + 1e-4, all_double=True) == Kind.VALUE


def test_comparing_in_pieces_finds_the_worst_element_of_all():
    wanted = np.ones((3, 300_000), np.float32)
    got = wanted.copy()
    got[0, 5], got[2, 7] = 2, 4
    found = difference(wanted, got)
    assert found.text.startswith("differs in 2 of 900,000 elements: at [2, 7] it is 4, not 1")
    assert (found.largest, found.norm) == (3, pytest.approx(10**0.5))
    assert "at [0, 5] it is 2, not 1" in difference(wanted.astype(int), got.astype(int)).text


@pytest.mark.parametrize(
    "narrowing",
    [
        "h = Cast<to = 10>(m)  y = Cast<to = 1>(h)",
        "q = QuantizeLinear(m, step, zero)  y = DequantizeLinear(q, step, zero)",
    ],
)
def test_a_result_cannot_widen_its_own_tolerance(check, narrowing):
    interface = "g (float[99] x) => (float[99] y) <float k = {1.002}, float step = {0.001}, int16 zero = {0}>"
    with pytest.raises(Mismatch):
        check(f"{interface} {{ y = Identity(x) }}", f"{interface} {{ m = Mul(x, k)  {narrowing} }}")


SCALED = "g (float[200, 1000] x) => ({}) <float k = {{{}}}, float step = {{1}}, int8 zero = {{0}}> {{ {} }}"


@pytest.mark.parametrize(
    ("output", "rest"),
    [
        ("float[?, ?] y", "y = Floor(m)"),
        ("int64[?, ?] y", "y = Cast<to = 7>(m)"),
        ("float[?, ?] y", "q = QuantizeLinear(m, step, zero)  y = DequantizeLinear(q, step, zero)"),
    ],
)
def test_steps_that_the_last_bit_tips_are_excused_with_a_reason_and_no_others(
    save, verifier_for, output, rest
):
    original, close, wrong = (
        save(SCALED.format(output, factor, f"m = Mul(x, k)  {rest}")) for factor in (20, 20.00002, 20.1)
    )
    verifier = verifier_for(original)
    verification = verifier.check(close)
    assert verification.status == "verified"
    assert "the original moves about as much when the last bits" in verification.notes[0]
    assert verifier.check(original).notes == ()
    with pytest.raises(Mismatch):
        verifier.check(wrong)


def test_the_coarse_tail_of_a_sigmoid_is_no_alarm(check):
    graph = """g (float[999] x) => (float[999] y) <float k = {{{}}}, float prior = {{-14}}> {{
        m = Mul(x, k)  a = Add(m, prior)  y = Sigmoid(a) }}"""
    assert check(graph.format("0.3"), graph.format("0.3000001")).status == "verified"


def test_an_output_that_is_all_rounding_error_may_change(check):
    interface = "g (float[32, 100] x) => (float[32, 1] y) <int64[1] last = {1}>"
    mean = "m = ReduceMean(x, last)"
    original = f"{interface} {{ {mean}  c = Sub(x, m)  y = ReduceMean(c, last) }}"
    verification = check(original, f"{interface} {{ {mean}  y = Sub(m, m) }}")
    assert verification.status == "verified"
    assert 0 < verification.max_difference < 1e-6


def test_an_output_that_is_tiny_but_exact_may_not(check):
    graph = "g (float[32] x) => (float[32] y) <float k = {{{}}}> {{ y = Mul(x, k) }}"
    with pytest.raises(Mismatch):
        check(graph.format("1e-9"), graph.format("1.01e-9"))


def test_a_set_tolerance_is_not_widened_for_rounding_error(check):
    graph = "g (float[99] x) => (float[99] y) <float k = {{{}}}> {{ y = Mul(x, k) }}"
    assert check(graph.format("1"), graph.format("1.0000002"), rtol=0).status == "verified"
    with pytest.raises(Mismatch):
        check(graph.format("1"), graph.format("1.0000002"), rtol=0, atol=0)


def test_inputs_that_make_a_model_chaotic_are_passed_over(check):
    graph = """g (float[999] x) => (float[999] y) <float k = {{{}}}> {{
        a = Mul(x, k)  e = Exp(a)  y = Sin(e) }}"""
    verification = check(graph.format("8"), graph.format("8.000001"))
    assert verification.status == "verified"
    assert verification.notes[-1].startswith("inputs were drawn again")


def test_a_model_that_is_chaotic_on_all_inputs_is_unverified_and_differs(check):
    graph = "g (float[999] x) => (float[999] y) <float k = {{{}}}> {{ a = Mul(x, k)  y = Sin(a) }}"
    verification = check(graph.format("1e7"), graph.format("1.0000002e7"))
    assert (verification.status, verification.differs) == ("unverified", True)
