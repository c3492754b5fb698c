import numpy as np
import pytest

import burnish
from burnish import graph_pass
from burnish.pipeline.graph.kinds import VIEWS
from burnish.pipeline.passes.matcher import Any, Constant, OneOf, Op, Scalar, Through, pattern_pass
from tests.pipeline.samples import operators, parse


def model(nodes, outputs="float[2] y"):
    weights = {"two": np.float32(2), "three": np.float32(3), "w": np.float32([1, 2]), "axes": np.int64([0])}
    return parse(f"g (float[2] x, float[2] z) => ({outputs}) {{ {nodes} }}", **weights)


def matches(pattern, nodes, **kwargs):
    """The matches, and the reasons for near misses."""
    found = []

    @pattern_pass(pattern)
    def note(match, build):
        found.append(match)

    report = burnish.optimize(
        model(nodes, **kwargs), passes=[note], only=["note"], verify=False, explain=True
    ).report
    return found, [each.why for each in report.explanation]


x = Any()


@pytest.mark.parametrize(
    ("pattern", "nodes", "count"),
    [
        (Op("Mul", Op("Relu", x), Scalar(2)), "a = Relu(x) y = Mul(a, two)", 1),
        (Op("Mul", Op("Relu", x), Scalar(2)), "a = Relu(x) y = Mul(two, a)", 1),
        (Op("Mul", Op("Relu", x), Scalar(2)), "a = Relu(x) y = Mul(a, three)", 0),
        (Op("Div", Op("Relu", x), Scalar()), "a = Relu(x) y = Div(two, a)", 0),
        (Op("Max", x, Scalar()), "y = Max(x, two, z)", 0),
        (Op("Add", x, Op("Relu", x)), "a = Relu(x) y = Add(a, x)", 1),
        (Op("Add", x, Op("Relu", x)), "a = Relu(x) y = Add(a, z)", 0),
        (Op("Add", x, Constant(rank=1)), "y = Add(w, x)", 1),
        (Op("Add", x, Constant(rank=1)), "y = Add(two, x)", 0),
        (Op("Neg", Op("Relu")), "a = Relu(x) b = Neg(a) y = Add(a, b)", 0),
        (Op("Neg", Op("Relu", shared=True)), "a = Relu(x) b = Neg(a) y = Add(a, b)", 1),
        (Op("Neg", OneOf(Op("Relu"), Op("Abs"))), "a = Abs(x) y = Neg(a)", 1),
        (Op("Neg", Through(["Cast"], Op("Relu"))), "a = Relu(x) y = Neg(a)", 1),
        (Op("Neg", Through(["Cast"], Op("Relu"))), "a = Relu(x) b = Cast <to = 1> (a) y = Neg(b)", 1),
        (
            Op("Neg", Through(VIEWS, Op("Relu"))),
            "a = Relu(x) b = Unsqueeze(a, axes) c = Squeeze(b, axes) y = Neg(c)",
            1,
        ),
        (Op("Neg", Through(["Mul"], Op("Relu"))), "a = Relu(x) b = Mul(a, z) y = Neg(b)", 0),
        (Op("Elu", where=(lambda node: node.attribute("alpha") == 1, "")), "y = Elu <alpha = 2.0> (x)", 0),
    ],
)
def test_what_a_pattern_matches(pattern, nodes, count):
    assert len(matches(pattern, nodes)[0]) == count


def test_a_match_gives_its_values_and_says_which_alternative_it_took():
    relu, absolute, factor = Op("Relu", x), Op("Abs", x), Scalar()
    ((found,), _) = matches(Op("Mul", OneOf(relu, absolute), factor), "a = Abs(z) y = Mul(three, a)")
    assert (found[x].name, found.scalar(factor), relu in found, absolute in found) == ("z", 3, False, True)


CHAIN = Op("Neg", Op("Abs", Op("Exp", Op("Mul", Op("Relu"), Scalar(2)))))


@pytest.mark.parametrize(
    ("start", "outputs", "reasons"),
    [
        ("a = Relu(x) b = Mul(a, three)", "float[2] y", ["'three' is 3, not 2"]),
        ("a = Relu(x) b = Mul(a, two)", "float[2] y, float[2] c", ["Exp 'c' is read by other nodes too"]),
        ("unused = Relu(x) a = Sin(x) b = Mul(a, two)", "float[2] y", ["Sin 'a' is no Relu"]),
        ("b = Sin(x) unused = Mul(x, z) also = Relu(x)", "float[2] y", []),
    ],
)
def test_a_near_match_is_explained_and_a_far_one_is_not(start, outputs, reasons):
    assert matches(CHAIN, f"{start} c = Exp(b) d = Abs(c) y = Neg(d)", outputs=outputs) == ([], reasons)


def test_a_change_is_seen_as_far_downstream_as_a_pattern_is_deep():
    depth, pattern = 20, Op("Softsign", x)
    for _ in range(depth):
        pattern = Op("Sigmoid", pattern)

    @pattern_pass(Op("Neg", pattern))
    def deep(found, build):
        return build.op("Abs", found[x])

    @graph_pass()
    def swap(graph, build):
        for node in graph.nodes():
            if node.kind == "Tanh":
                build.replace(node.output, build.op("Softsign", node.inputs[0]))

    steps = " ".join(f"v{index + 1} = Sigmoid(v{index})" for index in range(depth))
    result = burnish.optimize(
        model(f"v0 = Tanh(x) {steps} y = Neg(v{depth})"), passes=[deep, swap], verify=False
    )
    assert operators(result.model) == {"Abs": 1}


def test_a_pattern_must_end_in_an_operator():
    with pytest.raises(TypeError, match="must end in an operator"):
        pattern_pass(Any())


def test_only_the_whole_of_a_near_match_is_explained():
    text = """g (float[4] x) => (float[4] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half)
    }"""
    explanation = burnish.optimize(parse(text), explain=True).report.explanation
    assert [(each.node, each.why) for each in explanation] == [("Mul 'y'", "Gelu needs --opset 20")]
