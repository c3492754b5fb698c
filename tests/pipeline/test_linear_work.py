"""A guard against quadratic work, which counts visits to nodes and values instead of seconds."""

import pytest

import burnish
from benchmarks import awkward
from burnish.pipeline.graph.nodes import Node, Value
from tests.pipeline.samples import parse

SMALL, LARGE = 150, 600
MOST_GROWTH = 1.1 * LARGE / SMALL


@pytest.fixture
def visits(monkeypatch):
    """Counts every read of a node or value in a conversion, and every comparison, as in `list.index`."""
    count = 0

    def counted(function):
        def visit(*arguments):
            nonlocal count
            count += 1
            return function(*arguments)

        return visit

    for kind in (Node, Value):
        for name in kind.__slots__:
            slot = getattr(kind, name)
            monkeypatch.setattr(kind, name, property(counted(slot.__get__), slot.__set__))
        monkeypatch.setattr(kind, "__eq__", counted(object.__eq__))
        monkeypatch.setattr(kind, "__hash__", counted(object.__hash__))

    def convert(model, **options):
        before = count
        burnish.optimize(model, verify=False, **options)
        return count - before

    return convert


def repeated(body, inputs="", outputs="", rest=""):
    """A model in which step `i` leads from the value `v{i}` to `v{j}`."""

    def make(n):
        def each(text):
            return " ".join(text.replace("{i}", str(i)).replace("{j}", str(i + 1)) for i in range(n))

        ports = f"({each(inputs)} bool c, float[4, 4] v0) => ({each(outputs)} float[4, 4] v{n})"
        return parse(f"g {ports} <float[4, 4] w = {{{', '.join('1' * 16)}}}> {{ {each(body)} }} {rest}")

    return make


SHAPES = {
    **{name: lambda n, name=name: awkward.make(name, n) for name in awkward.SHAPES},
    "n inputs": repeated("v{j} = Add(v{i}, x{i})", inputs="float[4, s{i}] x{i},"),
    "n outputs of one value": repeated("y{i} = Identity(v0) v{j} = Sin(v{i})", outputs="float[4, 4] y{i},"),
    "n equal nodes": repeated("e{i} = Exp(v0) v{j} = Max(v{i}, e{i})"),
    "n products of one value": repeated(
        "p{i} = MatMul(v{i}, w) q{i} = MatMul(v0, v{i}) v{j} = Add(p{i}, q{i})"
    ),
    "n transposes": repeated("t{i} = Transpose(v{i}) v{j} = Relu(t{i})"),
    "n constant factors": repeated("k{i} = Constant<value_float = 1.{i}>() v{j} = Mul(v{i}, k{i})"),
    "n function calls": repeated(
        "v{j} = local.F(v{i})", rest='<domain: "local", opset_import: ["": 17]> F (a) => (b) { b = Sin(a) }'
    ),
    "n decided branches": repeated(
        """k{i} = Constant<value = bool {1}>()
        v{j} = If(k{i}) <
            then_branch = t () => (float[4, 4] a{i}) { a{i} = Add(v{i}, w) },
            else_branch = e () => (float[4, 4] b{i}) { b{i} = Cos(v{i}) }
        >"""
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_visits_grow_no_faster_than_the_graph(visits, shape):
    small, large = (visits(SHAPES[shape](n), target="onnxruntime") for n in (SMALL, LARGE))
    assert SMALL < small < large <= MOST_GROWTH * small


@pytest.mark.parametrize(
    "search", [lambda node: node.graph.members.index(node), lambda node: node.graph.nodes()]
)
def test_the_guard_notices_a_pass_that_searches_the_graph(visits, search):
    @burnish.node_pass("Sin")
    def slow(node, _):
        """Changes nothing."""
        search(node)

    small, large = (visits(repeated("v{j} = Sin(v{i})")(n), passes=[slow]) for n in (SMALL, LARGE))
    assert large > MOST_GROWTH * small
