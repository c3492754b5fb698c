"""Large attributes stay in the file, and reach the result whole."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import burnish
from benchmarks import forest
from burnish.pipeline.driver.local_files import convert_file
from burnish.pipeline.io.wire import fields as wire
from burnish.pipeline.io.wire import tags
from burnish.pipeline.options import Options
from tests.pipeline.samples import converted, parse, run


def attributes(node):
    return {attribute.name: attribute.SerializeToString() for attribute in node.attribute}


@pytest.fixture(scope="module")
def trees():
    return forest.make(1_000_000)


@pytest.mark.parametrize("options", [{}, {"opset": 21}, {"fp16": True}, {"external_data": True}])
def test_a_tree_ensemble_is_carried_over(trees, options):
    [ensemble] = [node for node in converted(trees, **options).model.graph.node if node.domain]
    assert attributes(ensemble) == attributes(trees.graph.node[1])


def test_its_trees_never_become_python_objects(trees, tmp_path):
    onnx.save(trees, tmp_path / "in.onnx")
    convert_file(tmp_path / "in.onnx", tmp_path / "warm.onnx", Options(verify=False))
    tracemalloc.start()
    report = convert_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Options(verify=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.result.nodes == 1
    assert peak < 5 * report.source.bytes


def test_ensembles_that_differ_only_in_large_attributes_are_not_merged(trees):
    model = onnx.ModelProto.FromString(trees.SerializeToString())
    twin = onnx.NodeProto.FromString(model.graph.node[1].SerializeToString())
    next(each for each in twin.attribute if each.name == "target_weights").floats.reverse()
    twin.output[0] = "other"
    model.graph.node.pop()
    model.graph.node.extend([twin, helper.make_node("Sub", ["sum", "other"], ["y"])])
    result = burnish.optimize(model, verify=False).model
    assert run(result, x=np.ones((1, forest.FEATURES), np.float32))[0] != 0


def test_large_attributes_of_standard_operators_and_calls_are_read():
    model = parse(
        """g (float[n] x) => (float[n] y) { k = Constant<value_float = 1.0>() a = Add(x, k) y = local.F(a) }
        <domain: "local", opset_import: ["": 17]> F <by> (v) => (z) {
            k = Constant<value_floats: floats = @by>()
            z = Mul(v, k)
        }"""
    )
    numbers = np.arange(20_000, dtype=np.float32)
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("value_floats", numbers.tolist()))
    model.graph.node[2].attribute.append(helper.make_attribute("by", numbers.tolist()))
    result = burnish.optimize(model, verify=False).model
    np.testing.assert_array_equal(run(result, x=numbers)[0], 2 * numbers * numbers)


@pytest.mark.parametrize("ending", [b"\x40", wire.field(tags.ATTRIBUTE_GRAPH, b"")])
def test_damage_at_the_end_of_a_large_attribute_is_found(ending, tmp_path):
    attribute = helper.make_attribute("table", [*range(40_000)]).SerializeToString() + ending
    node = helper.make_node("Op", [], ["y"], domain="vendor").SerializeToString()
    graph = wire.field(tags.GRAPH_NODE, node + wire.field(tags.NODE_ATTRIBUTE, attribute))
    header = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)]).SerializeToString()
    (tmp_path / "in.onnx").write_bytes(header + wire.field(tags.MODEL_GRAPH, graph))
    with pytest.raises(burnish.BadInputError, match="truncated or corrupt"):
        convert_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Options(verify=False))
