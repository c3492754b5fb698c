"""What NumPy folds, held against onnxruntime at the edges of each type."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

import burnish
from burnish.pipeline.analysis.numpy_folding import TABLE
from burnish.pipeline.graph.types import DTYPES, ELEM_TYPES
from tests.pipeline.rules.behaviour import session

NUMBERS = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint64"]
HUGE = 2**63 - 1
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
EMPTY = np.zeros((0, 4), np.float32)


def edges(name):
    dtype = np.dtype(name)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        numbers = [
            0,
            -0.0,
            0.5,
            -1.5,
            2.5,
            3,
            -7,
            limits.max,
            limits.smallest_subnormal,
            np.inf,
            -np.inf,
            np.nan,
        ]
        return np.array(numbers, dtype)
    limits = np.iinfo(dtype)
    return np.array([n for n in (0, 1, 2, 7, -1, -2, -7, limits.min, limits.max) if n >= limits.min], dtype)


def pairs(name, *, divides=False):
    """Every edge value with every other, by broadcasting; without the divisions that stop the processor."""
    values = edges(name)
    is_guarded = divides and values.dtype.kind != "f"
    return values[:, None], values[(values != 0) & (values != -1)] if is_guarded else values


def castable(source, target):
    """A float that an integer type cannot hold has no defined Cast."""
    values = edges(source)
    if values.dtype.kind != "f" or target.kind not in "iu":
        return values
    return values[(np.abs(values) < 100) & ((values >= 0) | (target.kind == "i"))]


def calls(kind):
    """The inputs and attributes to try an operator with."""
    match kind:
        case "Abs" | "Ceil" | "Floor" | "Neg" | "Reciprocal" | "Sqrt":
            return [([edges(name)], {}) for name in NUMBERS]
        case "Not":
            return [([edges("bool")], {})]
        case "And" | "Or":
            return [(pairs("bool"), {})]
        case "Div":
            return [(pairs(name, divides=True), {}) for name in NUMBERS]
        case "Mod":
            integers = [(pairs(name, divides=True), {}) for name in NUMBERS if "int" in name]
            return integers + [(pairs(name, divides=True), {"fmod": 1}) for name in NUMBERS]
        case "Cast":
            both = itertools.product(DTYPES.values(), repeat=2)
            return [([castable(a, b)], {"to": ELEM_TYPES[b]}) for a, b in both]
        case "Where":
            return [([edges("bool")[:, None, None], *pairs(name)], {}) for name in NUMBERS]
        case "Slice":
            bounds = itertools.product((-HUGE, -5, -1, 0, 2, 4), (-HUGE, -5, -1, 0, 3), (-3, -1, 2))
            return [([GRID, [start], [end], [-1], [step]], {}) for start, end, step in bounds] + [
                ([EMPTY, [-1], [-HUGE], [0], [-1]], {}),
                ([GRID, [1, 0], [HUGE, 0]], {}),
            ]
        case "Gather":
            indices = (-1, [[-4, 3]], np.zeros(0, np.int64), np.array([2, 2], np.int32))
            return [([data, each], {"axis": -1}) for data in (GRID, EMPTY) for each in indices]
        case "Concat":
            return [([GRID, EMPTY, GRID], {"axis": -2}), ([EMPTY, EMPTY], {"axis": 1})]
        case "Range":
            triples = ((5, -4, -2), (0, 0, 1), (3, 1, 1), (-3, 4, 3))
            return [
                ([*np.array(triple, name)], {})
                for triple in triples
                for name in ("int32", "int64", "float32")
            ]
        case "ConstantOfShape":
            return [
                ([[2, 0]], {}),
                ([np.zeros(0, np.int64)], {"value": numpy_helper.from_array(np.array([-7]))}),
            ]
        case "Expand":
            return [([GRID, [2, 1, 1]], {}), ([GRID[:1], [0, 1]], {}), ([GRID, [1]], {})]
        case "Reshape":
            return [([GRID, [0, -1, 2]], {}), ([EMPTY, [2, 0]], {"allowzero": 1}), ([EMPTY, [-1, 2]], {})]
        case "Flatten":
            return [([data], {"axis": axis}) for data in (GRID, EMPTY) for axis in (-1, 0, 2)]
        case "Squeeze":
            return [([GRID[None, :, :1]], {}), ([GRID[None, :, :1], [-1]], {})]
        case "Unsqueeze":
            return [([GRID, [-1, 0]], {}), ([EMPTY, [1]], {})]
        case "Transpose":
            return [([GRID[None]], {}), ([GRID[None]], {"perm": [1, 2, 0]}), ([EMPTY], {})]
    return [(pairs(name), {}) for name in NUMBERS] + [([EMPTY, GRID[0]], {})]


def one_node(kind, inputs, attributes):
    constants = [numpy_helper.from_array(np.asarray(each), f"x{slot}") for slot, each in enumerate(inputs)]
    node = helper.make_node(kind, [constant.name for constant in constants], ["y"], **attributes)
    graph = helper.make_graph([node], "g", [], [helper.make_empty_tensor_value_info("y")], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def folded(model):
    graph = burnish.optimize(model, verify=False, only=["fold_constants"]).model.graph
    return None if graph.node else numpy_helper.to_array(graph.initializer[0])


@pytest.mark.parametrize("kind", sorted(TABLE.keys() - {"Identity"}))
def test_a_folded_result_is_what_onnxruntime_computes(kind):
    compared = 0
    for inputs, attributes in calls(kind):
        model = one_node(kind, inputs, attributes)
        try:
            original = session(model)
        except Exception:  # No kernel takes this type.
            continue
        (wanted,) = original.run(None, {})
        np.testing.assert_array_equal(folded(model), wanted, f"of {inputs} with {attributes}", strict=True)
        compared += 1
    assert compared


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Div", [[1], [0]], {}),
        ("Mod", [[1], [0]], {}),
        ("Div", [[-HUGE - 1], [-1]], {}),
        ("Cast", [np.float32("nan")], {"to": ELEM_TYPES[np.dtype("int32")]}),
        ("Cast", [np.float32(2**63)], {"to": ELEM_TYPES[np.dtype("int64")]}),
        ("Cast", [np.float32(-1)], {"to": ELEM_TYPES[np.dtype("uint8")]}),
        ("Gather", [GRID, [3]], {}),
        ("Reshape", [GRID, [5]], {}),
    ],
)
def test_what_is_an_error_or_undefined_is_left_to_the_runtime(kind, inputs, attributes):
    assert folded(one_node(kind, inputs, attributes)) is None
