"""Node orders, and sort jobs on models and edge lists."""

import io
import random
import zipfile

import numpy as np
import onnx
import pytest

import burnish
from burnish.pipeline.io.read import edge_lists
from burnish.pipeline.io.wire import fields as wire
from burnish.pipeline.options import Options
from tests.pipeline.samples import EXPORTED, files_in, graphs, parse, without_passes
from tests.pipeline.sorts import sort_file

DIAMOND = "c = Neg(k)  a1 = Abs({x})  b1 = Exp({x})  b2 = Sin(b1)  a2 = Cos(a1)  {y} = Sum(a2, b2, c)"
ORDERS = {
    "keep": ["Neg", "Abs", "Exp", "Sin", "Cos", "Sum"],
    "bfs": ["Abs", "Exp", "Neg", "Sin", "Cos", "Sum"],
    "dfs": ["Neg", "Abs", "Cos", "Exp", "Sin", "Sum"],
}


def sort_model(model, folder, **options):
    (folder / "in.onnx").write_bytes(model.SerializeToString())
    report = sort_file(folder / "in.onnx", folder / "out.onnx", Options(**options))
    return onnx.load(folder / "out.onnx"), report


def bodies(model):
    return [graph for root in (model.graph, *model.functions) for graph in graphs(root)]


@pytest.mark.parametrize("job", ["sort", "convert"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("place", ["graph", "subgraph", "function"])
def test_each_order_in_each_kind_of_graph(place, order, job, tmp_path):
    diamond = DIAMOND.format(x="x", y="y")
    head = "g (float x, bool flag) => (float %s) <float k = {1}>"
    branch = f"t () => (float y) {{ {diamond} }}"
    other = "e () => (float q) { q = Relu(x) }"
    text = {
        "graph": f"{head % 'y'} {{ {diamond} }}",
        "subgraph": f"{head % 'z'} {{ z = If(flag) <then_branch = {branch}, else_branch = {other}> }}",
        "function": f"""{head % "z"} {{ z = local.F(x) }}
            <domain: "local", opset_import: ["": 17]>
            F (x) => (y) {{ k = Constant<value_float = 1.0>() {diamond} }}""",
    }[place]
    model = parse(text)
    result = (
        sort_model(model, tmp_path, order=order)[0]
        if job == "sort"
        else without_passes(model, order=order).model
    )
    written = [node.op_type for node in max(bodies(result), key=lambda body: len(body.node)).node]
    if place == "function":
        # Here Neg reads a node, so it is on the second level.
        wanted = (
            ["Abs", "Exp", "Constant", "Sin", "Cos", "Neg", "Sum"]
            if order == "bfs"
            else ["Constant", *ORDERS[order]]
        )
        assert written == wanted
    else:
        assert written == ORDERS[order]


def without_order(model):
    for body in reversed(bodies(model)):
        body.node.sort(key=lambda node: list(node.output))
    return model


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["script_ifloop_ts", "bert_dy"])
def test_a_shuffled_model_is_repaired_and_nothing_else_changes(name, order, tmp_path):
    model = onnx.load(next(path for path in EXPORTED if path.stem == name))
    draw = random.Random(0)
    for body in bodies(model):
        body.node.sort(key=lambda _: draw.random())
        for part in (body, body.node[0]):
            part.MergeFromString(wire.field(wire.tag(900), b"unknown"))
    result, report = sort_model(model, tmp_path, order=order)
    onnx.checker.check_model(result)
    assert (report.changed, report.kind, report.result.bytes) == (True, "sort", report.source.bytes)
    assert without_order(result).SerializeToString() == without_order(model).SerializeToString()


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_a_sorted_model_keeps_its_bytes(path, tmp_path):
    report = sort_file(path, tmp_path / "out.onnx", Options())
    assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes()
    assert (report.changed, report.result.digest) == (False, report.source.digest)


def test_the_report_gives_the_levels(tmp_path):
    model = parse(f"g (float x) => (float y) <float k = {{1}}> {{ {DIAMOND.format(x='x', y='y')} }}")
    sort = sort_model(model, tmp_path)[1].sort
    assert (sort.levels, sort.widest_level, sort.widths, sort.device) == (3, 3, (3, 2, 1), "cpu")


@pytest.fixture
def sort_edges(tmp_path):
    def sort(order="keep", content=None, **arrays):
        source = tmp_path / "edges.NPZ"
        with source.open("wb") as file:
            file.write(content) if content is not None else np.savez_compressed(file, **arrays)
        try:
            sort_file(source, tmp_path / "out" / "sorted.npz", Options(order=order))
        except burnish.BurnishError:
            assert files_in(tmp_path) == [source.name]
            raise
        with np.load(tmp_path / "out" / "sorted.npz") as result:
            return result["order"].tolist(), result["levels"].tolist()

    return sort


@pytest.mark.parametrize("dtype", ["int32", "uint8", "uint64", ">i8"])
def test_an_edge_list_gets_its_order_and_levels(sort_edges, dtype):
    src, dst = np.array([[3, 1, 2], [1, 0, 0]], dtype)
    assert sort_edges(src=src, dst=dst) == ([2, 3, 1, 0], [2, 1, 0, 0])
    assert sort_edges(src=src, dst=dst, num_nodes=5) == ([2, 3, 4, 1, 0], [2, 1, 0, 0, 0])
    assert sort_edges("dfs", src=src, dst=dst, num_nodes=5)[0] == [2, 3, 1, 0, 4]


def test_an_edge_list_may_be_empty(sort_edges):
    assert sort_edges(src=[], dst=[]) == ([], [])
    assert sort_edges(src=[], dst=[], num_nodes=2) == ([0, 1], [0, 0])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"src": [0, 1, 2], "dst": [1, 2, 1]}, "cycle: [12] -> [12] -> [12]$"),
        ({"src": [0], "dst": [1], "num_nodes": 10**12}, "claims 1,000,000,000,000 nodes"),
        ({"src": [0], "dst": [2**32]}, "dst holds the id 4294967296"),
        ({"src": [0], "dst": [10**8]}, "1 edges and 100,000,001 nodes would take 2,670 MiB"),
        ({"src": [0], "dst": [5], "num_nodes": 2}, "5"),
        ({"src": [-1], "dst": [0]}, "-1"),
        ({"src": [0], "dst": [1], "num_nodes": -1}, "num_nodes"),
        ({"src": [0], "dst": [1], "num_nodes": [2, 2]}, "one integer"),
        ({"src": [0, 1], "dst": [1]}, "src has 2 entries but dst has 1"),
        ({"src": [[0]], "dst": [[1]]}, "dimension"),
        ({"src": [0.5], "dst": [1]}, "must hold integers"),
        ({"src": np.array([0], object), "dst": [1]}, "must hold integers"),
        ({"edges": [0]}, "needs the arrays src and dst"),
        ({"content": b"not an archive"}, "no NumPy .npz"),
        ({"content": b""}, "no NumPy .npz"),
    ],
)
def test_a_bad_edge_list_is_refused(sort_edges, arrays, cause):
    with pytest.raises(burnish.BadInputError, match=cause):
        sort_edges(**arrays)


@pytest.mark.parametrize(("entries", "cause"), [(10**12, "the limit is"), (10**9, "cannot hold")])
def test_an_array_that_claims_more_than_it_holds_is_refused_unread(sort_edges, entries, cause):
    header, content = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i8", "fortran_order": False, "shape": (entries,)}
    )
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("src.npy", "dst.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(burnish.BadInputError, match=cause):
        sort_edges(content=content.getvalue())


def test_an_edge_list_that_unpacks_to_far_more_than_its_size_is_refused_unread(sort_edges, monkeypatch):
    monkeypatch.setattr(edge_lists, "MEMORY_FOR_ANY_FILE", 2**20)
    chain = np.arange(300_000)
    with pytest.raises(burnish.BadInputError, match="its 300,000 edges would take 3 MiB to sort"):
        sort_edges(src=chain * 0, dst=chain * 0 + 1)
    assert sort_edges(src=chain, dst=chain + 1)[1] == [*range(300_001)]


def test_a_damaged_edge_list_ends_in_a_result_or_a_message(tmp_path):
    source, draw, refused = tmp_path / "edges.npz", random.Random(0), 0
    for case in range(300):
        [np.savez, np.savez_compressed][case % 2](source, src=[0, 1], dst=[1, 2], num_nodes=3)
        damaged = bytearray(source.read_bytes())
        damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        source.write_bytes(damaged)
        try:
            assert sort_file(source, tmp_path / "out.npz", Options()).sort.levels == 3
        except burnish.BadInputError:
            refused += 1
    assert refused > 100
