"""Reads the rules' cases from `cases/*.txt`.

    == pass_name: what the case shows
    opset 13                      (optional; 17 otherwise)
    (float[n, 4] x)               the inputs
    ONNX text of the nodes        values named y, y2, ... are the outputs
    =>
    ONNX text of the result, or the word `stays` for a near miss

A constant is written where it is read: `[0, -1]` and `3` are int64, `0.5` is float32, `0.5h` is float16,
`true` is bool, and `W[8, 4]` is a random float32 weight, positive if spelled `P[8, 4]`. `T[4, 8]` is the
transpose of the case's first constant. In a result, a weight stands for any constant of its shape, and
attributes that are not mentioned may have any value.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ARGUMENTS = re.compile(r"\(([^()]*)\)(?=$| <)", re.MULTILINE)
_LITERAL = re.compile(r"\[\[.*?\]\]+(?=,\s\w|$)|[WPT]?\[.*?\]|(?<![\w.])-?\d[\d.e-]*h?|\btrue\b|\bfalse\b")


@dataclass(frozen=True)
class Case:
    rule: str
    title: str
    before: onnx.ModelProto
    after: onnx.ModelProto | None
    text: str
    """The case as it is written, without its heading."""


def read_cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.txt")):
        for block in re.split(r"^== ", path.read_text(), flags=re.MULTILINE)[1:]:
            heading, opset, inputs, before, after = re.fullmatch(
                r"(.*?)\n(?:opset (\d+)\n)?(\(.*?)\n(.*)\n=>\s(.*?)\s*", block, re.DOTALL
            ).groups()
            result = None if after == "stays" else build(inputs, after, opset)
            yield Case(
                *heading.split(": ", 1),
                build(inputs, before, opset),
                result,
                block.partition("\n")[2].strip(),
            )


def build(inputs, nodes, opset):
    constants = {}

    def name_of(literal):
        name = f"{'weight' if literal[0][0] in 'WPT' else 'constant'}{len(constants)}"
        constants[name] = _array(literal[0], len(constants))
        return name

    nodes, _, functions = nodes.partition("\n--\n")
    nodes = _ARGUMENTS.sub(lambda found: f"({_LITERAL.sub(name_of, found[1])})", nodes)
    ports, bracket, weights = inputs.partition(" <")
    imports = f'"": {opset or 17}, "local": 1, "com.microsoft": 1'
    graph = f"g {ports} => (){bracket}{weights} {{\n{nodes}\n}}"
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}\n{functions}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    outputs = sorted(name for node in model.graph.node for name in node.output if re.fullmatch(r"y\d?", name))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def _array(literal, seed):
    if literal[0] == "T":
        return _array(f"W{ast.literal_eval(literal[1:])[::-1]}", 0).T
    if literal[0] in "WP":
        weight = np.random.default_rng(seed).standard_normal(ast.literal_eval(literal[1:]), np.float32)
        return weight if literal[0] == "W" else abs(weight) + np.float32(0.5)
    if literal.endswith("h"):
        return np.array(float(literal[:-1]), np.float16)
    array = np.array(ast.literal_eval(literal.replace("true", "True").replace("false", "False")))
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def differences(expected, actual):
    """Where the graph of `actual` is not the one that `expected` describes."""
    if len(expected.graph.node) != len(actual.graph.node):
        yield f"{len(actual.graph.node)} nodes"
    for output in expected.graph.output:
        yield from _compare(_definitions(expected), output.name, _definitions(actual), output.name)


def _definitions(model):
    found = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return found | {name: node for node in model.graph.node for name in node.output}


def _compare(expected, wanted_name, actual, name):
    wanted, got = expected.get(wanted_name, wanted_name), actual.get(name, name)
    if type(wanted) is not type(got):
        yield f"{name} is not like {wanted_name}"
    elif isinstance(wanted, np.ndarray):
        is_any = wanted_name.startswith("weight")
        if (wanted.shape, wanted.dtype) != (got.shape, got.dtype) or not (is_any or np.allclose(wanted, got)):
            yield f"{name} is {got!r}"
    elif isinstance(wanted, str):
        if wanted != got:
            yield f"{name} is read in place of {wanted_name}"
    elif _outline(wanted, wanted_name) != _outline(got, name):
        yield f"{name} comes from {helper.printable_node(got)}"
    else:
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in got.attribute}
        for attribute in wanted.attribute:
            value, other = helper.get_attribute_value(attribute), given.get(attribute.name)
            if isinstance(value, onnx.GraphProto):
                value, other = ([node.op_type for node in graph.node] for graph in (value, other))
            if value != other:
                yield f"{attribute.name} of {got.op_type} is {other}"
        for wanted_input, got_input in zip(wanted.input, got.input, strict=True):
            yield from _compare(expected, wanted_input, actual, got_input)


def _outline(node, output):
    return node.op_type, len(node.input), [*node.output].index(output)
