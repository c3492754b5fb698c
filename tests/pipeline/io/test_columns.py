"""The compiled and threaded reader against plain Python, and graphs that are read together."""

import random

import numpy as np
import onnx
import pytest

from benchmarks import awkward, hugegraph
from burnish import BadInputError
from burnish.kernels import jit, threads
from burnish.pipeline.io.wire import numbering, spans
from burnish.pipeline.io.write import reorder, staging
from burnish.pipeline.options import Options
from tests.pipeline.samples import graphs, parse, run, without_passes
from tests.pipeline.sorts import sort_file


@pytest.fixture(params=[1, 3])
def compiled(request, monkeypatch):
    monkeypatch.setattr(jit, "STEPS_WORTH_LOADING", 0)
    monkeypatch.setattr(threads, "ITEMS_PER_THREAD", 8)
    monkeypatch.setattr(threads, "_budget", request.param)


def assert_numbered_as_by_a_dict(names):
    bounds, expected = spans.offsets([*map(len, names)]), {}
    ids, firsts = numbering.number(memoryview(b"".join(names)), bounds[:-1], bounds[1:])
    assert ids.tolist() == [expected.setdefault(name, len(expected)) for name in names]
    assert firsts.tolist() == np.unique(ids, return_index=True)[1].tolist()


@pytest.mark.usefixtures("compiled")
class TestCompiled:
    def test_names_of_every_length_that_differ_in_one_byte(self):
        names = [
            bytes(at) + bytes([byte]) + bytes(size - at)
            for size in range(40)
            for at in range(size + 1)
            for byte in range(16)
        ]
        assert_numbered_as_by_a_dict(random.Random(0).choices([b"", *names], k=40_000))

    def test_names_with_one_hash_are_told_apart(self, monkeypatch):
        monkeypatch.setattr(
            numbering._HASH, "compiled", lambda _data, _starts, _ends, hashes, *_: hashes.fill(7)
        )
        names = [b"a" * at + b"b" + b"a" * (size - at) for size in range(26) for at in range(size + 1)]
        for first in (b"", b"a" * 5, b"a" * 8, b"a" * 25):
            assert_numbered_as_by_a_dict([first, *names, first, *names])

    @pytest.mark.parametrize("order", ["keep", "bfs", "dfs"])
    def test_a_sort_writes_what_the_interpreter_writes(self, order, tmp_path, monkeypatch):
        monkeypatch.setattr(reorder, "_CHUNK_BYTES", 5000)
        monkeypatch.setattr(staging, "WORTH_A_THREAD_BYTES", 0)
        hugegraph.write(tmp_path / "in.onnx", 3000)
        report = sort_file(tmp_path / "in.onnx", tmp_path / "a.onnx", Options(order=order))
        assert hugegraph.is_sorted(tmp_path / "a.onnx", 3000)
        monkeypatch.undo()
        monkeypatch.setattr(jit, "STEPS_WORTH_LOADING", 10**18)
        monkeypatch.setattr(jit, "_interpreted_steps", 0)
        assert (
            sort_file(tmp_path / "in.onnx", tmp_path / "b.onnx", Options(order=order)).result == report.result
        )

    @pytest.mark.parametrize("order", ["keep", "dfs"])
    def test_a_cycle_is_told_by_its_nodes(self, order, tmp_path):
        model = awkward.make("A chain of n Identities", 100)
        model.graph.node[50].input[0] = "v52"
        onnx.save(model, tmp_path / "in.onnx")
        with pytest.raises(BadInputError, match="Identity 'v51' -> Identity 'v52' -> Identity 'v51'"):
            sort_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Options(order=order))


SAME_NAMES = """g (float x, bool c) => (float y) {
    y = Add(a, b)
    a = If(c) <
        then_branch = t () => (float r) { r = Neg(m) m = Abs(x) },
        else_branch = e () => (float r) {
            r = If(c) <
                then_branch = t () => (float s) { s = Sin(m) },
                else_branch = e () => (float s) { s = Mul(m, k) }
            >
            m = Exp(b)
            k = Constant<value_float = 2.0>()
        }
    >
    b = If(c) <
        then_branch = t () => (float r) { r = Neg(m) m = Abs(x) },
        else_branch = e () => (float r) { r = Add(m, k) m = Cos(x) k = Constant<value_float = 2.0>() }
    >
}"""


@pytest.mark.parametrize("order", ["keep", "bfs", "dfs"])
@pytest.mark.parametrize("job", ["sort", "convert"])
def test_sibling_subgraphs_may_use_the_same_names(job, order, tmp_path):
    (tmp_path / "in.onnx").write_bytes(parse(SAME_NAMES).SerializeToString())
    if job == "sort":
        sort_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Options(order=order))
    result = (
        onnx.load(tmp_path / "out.onnx")
        if job == "sort"
        else without_passes(parse(SAME_NAMES), order=order, verify=False).model
    )
    onnx.checker.check_model(result)
    x = np.array(0.5, np.float32)
    assert run(result, x=x, c=np.array(True))[0] == -1
    np.testing.assert_allclose(
        run(result, x=x, c=np.array(False))[0], 2 * np.exp(np.cos(x) + 2) + np.cos(x) + 2, 1e-6
    )


def test_one_subgraph_of_many_is_repaired(tmp_path):
    model = awkward.make("n nodes in small subgraphs", 200)
    expected = model.SerializeToString()
    [*graphs(model.graph)][37].node.reverse()
    onnx.save(model, tmp_path / "in.onnx")
    assert sort_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Options()).changed
    assert (tmp_path / "out.onnx").read_bytes() == expected
