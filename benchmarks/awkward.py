"""Graphs of about `n` nodes whose shapes tempt an optimizer into quadratic work."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.helper import make_node


def _port(name: str, *shape: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _graph(nodes: list[NodeProto], weights: list[TensorProto], *output_shape: int) -> GraphProto:
    """Its input is v0, and its output that of the last node."""
    output = _port(nodes[-1].output[0], *output_shape)
    return helper.make_graph(nodes, "awkward", [_port("v0", 24)], [output], weights)


def identities(n: int) -> GraphProto:
    return _graph([make_node("Identity", [f"v{i}"], [f"v{i + 1}"]) for i in range(n)], [], 24)


def reshapes(n: int) -> GraphProto:
    shapes = [(2, 12), (3, 2, 4), (4, 6)]
    targets = [numpy_helper.from_array(np.array(shape, np.int64), f"s{i}") for i, shape in enumerate(shapes)]
    nodes = [make_node("Reshape", [f"v{i}", f"s{i % 3}"], [f"v{i + 1}"]) for i in range(n)]
    return _graph(nodes, targets, *shapes[(n - 1) % 3])


def consumers(n: int) -> GraphProto:
    """The shared value is an Identity's, so that all of its uses have to move."""
    nodes = [make_node(("Add", "Max")[i % 2], [f"v{i}", "shared"], [f"v{i + 1}"]) for i in range(n)]
    return _graph([make_node("Identity", ["v0"], ["shared"]), *nodes], [], 24)


def concat(n: int) -> GraphProto:
    """Every other input is an Identity's, so that the Concat's inputs change again and again."""
    nodes = [make_node(("Sin", "Identity")[i % 2], [f"v{i}"], [f"v{i + 1}"]) for i in range(n)]
    joined = make_node("Concat", [node.output[0] for node in nodes], ["joined"], axis=0)
    return _graph([*nodes, joined], [], 24 * n)


def equal_constants(n: int) -> GraphProto:
    elements = np.arange(24, dtype=np.float32)
    weights = [numpy_helper.from_array(elements, f"c{i}") for i in range(n)]
    nodes = [make_node(("Add", "Max")[i % 2], [f"v{i}", f"c{i}"], [f"v{i + 1}"]) for i in range(n)]
    return _graph(nodes, weights, 24)


def subgraphs(n: int) -> GraphProto:
    """A chain of Ifs, whose branches read a value of the main graph."""

    def branch(i: int, operator: str) -> GraphProto:
        inner, result = f"{operator}{i}_inner", f"{operator}{i}"
        nodes = [make_node("Identity", [f"v{i}"], [inner]), make_node(operator, [inner], [result])]
        return helper.make_graph(nodes, result, [], [_port(result, 24)])

    nodes = [
        make_node("If", ["choice"], [f"v{i + 1}"], then_branch=branch(i, "Sin"), else_branch=branch(i, "Cos"))
        for i in range(n // 5)
    ]
    graph = _graph(nodes, [], 24)
    graph.input.append(helper.make_tensor_value_info("choice", TensorProto.BOOL, []))
    return graph


SHAPES: dict[str, Callable[[int], GraphProto]] = {
    "A chain of n Identities": identities,
    "A chain of n Reshapes": reshapes,
    "One value with n consumers": consumers,
    "A Concat of n inputs": concat,
    "n equal constants": equal_constants,
    "n nodes in small subgraphs": subgraphs,
}


def make(shape: str, n: int) -> onnx.ModelProto:
    return helper.make_model(SHAPES[shape](n), ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
