"""Shape rules of the operators that hold subgraphs. Their bodies have been inferred before them."""

import itertools
from collections.abc import Callable

from onnx import ValueInfoProto

from burnish.pipeline.analysis.registry import FRESH, shape_rule
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Graph, Node
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import TensorType, tensor_type

BodyInference = Callable[[Graph, list[TensorType]], list[TensorType]]
"""Gives the types of a body's outputs from those of its inputs."""
_MAX_ITERATIONS = 4


def _either(a: TensorType, b: TensorType) -> TensorType:
    elem_type = a.elem_type or b.elem_type
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return tensor_type(elem_type)
    return tensor_type(elem_type, [x if x == y else FRESH for x, y in zip(a.shape, b.shape, strict=True)])


@shape_rule("If")
def _if(node: Node, _: NonzeroSizes) -> list[TensorType]:
    first, second = (branch.outputs for branch in node.subgraphs)
    return [_either(a.type, b.type) for a, b in zip(first, second, strict=False)]


@shape_rule("Loop", "Scan")
def _without_shapes(node: Node, _: NonzeroSizes) -> list[TensorType]:
    return [tensor_type(value.type.elem_type) for value in node.subgraphs[0].outputs[node.kind == "Loop" :]]


def loop_types(node: Node, results_of: BodyInference) -> list[TensorType]:
    """The outputs of a Loop or a Scan. A state keeps what holds before and after every iteration."""
    body, is_loop = node.subgraphs[0], node.kind == "Loop"
    scanned = 0 if is_loop else node.attribute("num_scan_inputs")
    states = [_lasting(value.type) for value in node.inputs[2 * is_loop : len(node.inputs) - scanned]]
    # Before opset 9, a Scan has a batch axis.
    if len(body.inputs) != len(node.inputs) or len(states) > len(node.outputs) or node.op.version < 9:
        return [tensor_type(value.type.elem_type) for value in body.outputs[is_loop:]]
    counters = [*map(_counter, body.header.input[: 2 * is_loop])]
    slices, length = _scanned_slices(node, scanned)
    for _ in range(_MAX_ITERATIONS):
        results = results_of(body, [*counters, *states, *slices])[is_loop:]
        joined = [_either(state, _lasting(result)) for state, result in zip(states, results, strict=False)]
        if joined == states:
            return states + _stacked(node, results[len(states) :], length)
        states = joined
    return [tensor_type(result.elem_type) for result in results]


def _counter(port: ValueInfoProto) -> TensorType:
    """The iteration number or the condition, which onnxruntime passes with the rank that is declared."""
    tensor = port.type.tensor_type
    has_rank = tensor.HasField("shape") and len(tensor.shape.dim) <= 1
    return tensor_type(tensor.elem_type, [1] * len(tensor.shape.dim) if has_rank else None)


def _lasting(known: TensorType) -> TensorType:
    """Without the elements and the unnamed sizes, which may be others in the next iteration."""
    shape = known.shape and [FRESH if sizes.is_opaque(size) else size for size in known.shape]
    return tensor_type(known.elem_type, shape)


def _scanned_slices(node: Node, count: int) -> tuple[list[TensorType], Dim]:
    """The types of what a Scan takes from its inputs in each iteration, and how many there are."""
    slices, length = [], FRESH
    axes = node.attribute("scan_input_axes") or (0,) * count
    for value, axis in zip(node.inputs[len(node.inputs) - count :], itertools.cycle(axes)):
        shape = [*value.shape] if value.shape and -len(value.shape) <= axis < len(value.shape) else None
        length = length if shape is None else shape.pop(axis)
        slices.append(tensor_type(value.type.elem_type, shape))
    return slices, length


def _stacked(node: Node, results: list[TensorType], length: Dim) -> list[TensorType]:
    declared = node.subgraphs[0].header.output
    axes = node.attribute("scan_output_axes") or (0,)
    stacked = []
    for result, port, axis in zip(results, declared[len(declared) - len(results) :], itertools.cycle(axes)):
        shape = None if result.shape is None else list(_lasting(result).shape or ())
        if shape is not None and node.kind == "Loop":
            shape = _as_declared(shape, port)
        if shape is not None:
            shape.insert(axis % (len(shape) + 1), length)
        stacked.append(tensor_type(result.elem_type, shape))
    return stacked


def _as_declared(shape: list[Dim], port: ValueInfoProto) -> list[Dim] | None:
    """After no iteration at all, onnxruntime takes the shape from the body's declaration."""
    tensor = port.type.tensor_type
    if not tensor.HasField("shape") or len(tensor.shape.dim) != len(shape):
        return None
    return [
        size if size == dim.dim_value else FRESH for size, dim in zip(shape, tensor.shape.dim, strict=True)
    ]
