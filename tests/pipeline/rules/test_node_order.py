"""The stored order of the nodes has no effect on what the passes do, and a second run finds nothing."""

import random

import numpy as np
import onnx
import pytest

import burnish
from tests.pipeline.rules.random_graphs import RandomGraph
from tests.pipeline.samples import MODELS, parse
from tests.tools import ROOT

# The random graphs are those whose count once depended on the order, or changed in a second run.
SOURCES = [ROOT / "examples/yolo.onnx", MODELS / "faults/shape_source_cycle.onnx", 461, 493, 769, 974, 1814]


def in_order(model, nodes):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.ClearField("node")
    copy.graph.node.extend(nodes)
    return copy


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: getattr(source, "stem", source))
def test_every_order_gives_the_same_operators(source):
    model = RandomGraph(source).model() if isinstance(source, int) else onnx.load(source)
    nodes = [*model.graph.node]
    by_level = burnish.optimize(model, verify=False, only=["remove_unused_weights"], order="bfs").model
    orders = [nodes, nodes[::-1], random.Random(1).sample(nodes, len(nodes))]

    results = [
        burnish.optimize(each, verify=False) for each in (by_level, *(in_order(model, o) for o in orders))
    ]
    for result in results:
        assert result.report.result.operators == results[0].report.result.operators
        assert not result.report.warnings
    assert not burnish.optimize(results[0].model, verify=False).report.rewrites


def test_the_nodes_that_remain_keep_their_stored_order():
    model = onnx.load(ROOT / "examples/yolo.onnx")
    result = burnish.optimize(model, verify=False).model
    before, after = (
        [node.name for node in each.graph.node if node.op_type == "Conv"] for each in (model, result)
    )
    assert after == before


def test_a_second_run_does_not_spend_the_growth_budget_again():
    tables = range(8)
    model = parse(
        f"""g (float[4096] x) => ({", ".join(f"float[4096] y{n}" for n in tables)}) {{
            {" ".join(f"t{n} = Range(start{n}, end{n}, one) y{n} = Mul(x, t{n})" for n in tables)}
        }}""",
        one=np.float32(1),
        **{f"start{n}": np.float32(n) for n in tables},
        **{f"end{n}": np.float32(n + 4096) for n in tables},
    )
    result = burnish.optimize(model, verify=False)

    assert 0 < result.report.result.operators["Range"] < len(tables)
    assert not burnish.optimize(result.model, verify=False).report.rewrites
