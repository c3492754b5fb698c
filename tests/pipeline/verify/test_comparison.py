import numpy as np
import pytest
from onnx import TensorProto

from burnish.pipeline.options import Options
from burnish.pipeline.verify.compare import Comparison, Kind
from burnish.pipeline.verify.tolerance import choose_tolerance
from burnish.pipeline.verify.verifier import Mismatch


def kind(wanted, got, types=(TensorProto.FLOAT,), operators=(), **options):
    tolerance = choose_tolerance(frozenset(types), frozenset(operators), Options(**options))
    difference = Comparison(tolerance).difference(wanted, got)
    return difference and difference.kind


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("wanted", "got", "expected"),
    [
        (floats(np.nan, np.inf, 1), floats(np.nan, np.inf, 1), None),
        (floats(1, 2), floats(1, np.nan), Kind.VALUE),
        (floats(1, np.nan), floats(1, 2), Kind.VALUE),
        (floats(np.inf), floats(3e38), Kind.VALUE),
        (floats(np.inf), floats(-np.inf), Kind.VALUE),
        (floats(0, 0), floats(0, 1e-6), Kind.VALUE),
        (floats(1e6, -2e6, 0.01), floats(1e6, -2e6, 0.2), None),
        (floats(1e-9, 2e-9), floats(1e-9, 2.1e-9), Kind.VALUE),
        (floats(-1e9, -1e9, -1e9, 1), floats(-1e9, -1e9, -1e9, 1.01), Kind.VALUE),
        (floats(600, 1e-3, 0.5), floats(600, 1e-3, 0.6), Kind.VALUE),
        (floats(1, 1), floats(1), Kind.SIZE),
        (floats(1), floats([1]), Kind.TYPE),
        (floats(1), np.ones(1), Kind.TYPE),
        (floats(1), None, Kind.TYPE),
        (np.array(2**62), np.array(2**62 + 1), Kind.VALUE),
        (np.array(["a"], object), np.array(["b"], object), Kind.VALUE),
        ([floats(1)], [floats(1), floats(1)], Kind.SIZE),
        ([{"a": 0.5, "b": 1.0}], [{"b": 1.0, "a": 0.5000001}], None),
        ([{"a": 0.5}], [{"a": 0.6}], Kind.VALUE),
        ([{"a": 0.5}], [{"b": 0.5}], Kind.SIZE),
    ],
)
def test_what_counts_as_a_difference(wanted, got, expected):
    assert kind(wanted, got) == expected


def test_tolerances_follow_the_narrowest_type_unless_they_are_set():
    wanted, got = floats(1, 2), floats(1.005, 2)
    half = (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert kind(wanted, got) == Kind.VALUE
    assert kind(wanted, got, half) is None
    assert kind(wanted, got, rtol=0.01) is None
    assert kind(wanted, got, rtol=0, atol=0.01) is None
    assert kind(wanted, got, half, rtol=0, atol=0.001) == Kind.VALUE
    assert kind(np.ones(1), np.ones(1) + 1e-4, (TensorProto.DOUBLE,)) == Kind.VALUE


def test_only_a_few_labels_can_be_put_down_to_ties():
    labels, places = np.zeros(10_000, np.int64), np.arange(10_000)
    assert kind(labels, labels + (places < 3), operators=["ArgMax"]) == Kind.TIE
    assert kind(labels, labels + (places < 30), operators=["ArgMax"]) == Kind.VALUE
    assert kind(labels, labels + (places < 3), operators=["Gather"]) == Kind.VALUE


def test_a_jump_that_the_original_makes_too_excuses_no_more_than_its_like():
    wanted, places = np.ones(1000, np.float32), np.arange(1000)
    nudged = wanted + (places == 0)
    comparison = Comparison(choose_tolerance(frozenset(), frozenset(), Options()))
    assert comparison.difference(wanted, nudged, nudged) is None
    assert comparison.difference(wanted, wanted + (places == 500), nudged).kind == Kind.CHAOS
    assert comparison.difference(wanted, wanted + (places > 500), nudged).kind == Kind.VALUE
    assert comparison.difference(wanted, wanted + (places == 500), wanted).kind == Kind.VALUE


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
    assert verification.max_difference < 1e-4
