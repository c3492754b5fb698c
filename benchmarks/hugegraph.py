"""Write a shuffled ONNX model of up to 18 million nodes, in seconds and in little memory.

Parallel lanes of Add nodes, each reading its own lane and the next. All names have one length, so all
nodes have one size, and NumPy can fill in their numbers without a protobuf message for each.
"""

import argparse
import math
import mmap
import re
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper

from burnish.pipeline.io.wire import tags
from burnish.pipeline.io.wire.fields import varint

MOST_NODES = 18_000_000
"""With more, the file would pass protobuf's limit of 2 GiB."""
CHUNK = 500_000
DIGITS = 8
POWERS = 10 ** np.arange(DIGITS - 1, -1, -1, dtype=np.int32)


def value_name(number: int) -> str:
    """Value 0 is the graph's input, and the others are made by the node of their number."""
    return f"/model/Add_{number:0{DIGITS}}_output_0"


_NODE = helper.make_node("Add", [value_name(0)] * 2, [value_name(0)], f"/model/Add_{0:0{DIGITS}}")
RECORD = onnx.GraphProto(node=[_NODE]).SerializeToString()
LEFT, RIGHT, OUTPUT, NAME = (slice(*found.span()) for found in re.finditer(b"0" * DIGITS, RECORD))


def write(path: Path, nodes: int) -> None:
    if not 1 <= nodes <= MOST_NODES:
        raise ValueError(f"the node count must be from 1 to {MOST_NODES:,}")
    first, last = (helper.make_tensor_value_info(value_name(at), TensorProto.FLOAT, [4]) for at in (0, nodes))
    rest = helper.make_graph([], "hugegraph", [first], [last]).SerializeToString()
    header = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)]).SerializeToString()
    lanes = math.isqrt(nodes)
    numbers = np.random.default_rng(0).permutation(np.arange(1, nodes + 1, dtype=np.int32))
    with path.open("wb") as file:
        file.write(header + varint(tags.MODEL_GRAPH) + varint(nodes * len(RECORD) + len(rest)))
        for start in range(0, nodes, CHUNK):
            own = numbers[start : start + CHUNK]
            left = np.maximum(own - lanes, 0)
            right = np.where(left > 0, left - (left - 1) % lanes + left % lanes, 0)
            records = np.tile(np.frombuffer(RECORD, np.uint8), (len(own), 1))
            for place, values in ((LEFT, left), (RIGHT, right), (OUTPUT, own), (NAME, own)):
                records[:, place] = values[:, None] // POWERS % 10 + ord("0")
            file.write(records.data)
        file.write(rest)


def is_sorted(path: Path, nodes: int) -> bool:
    """Whether a reordered copy of such a model has every node, each after those that it reads."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = data.find(RECORD[: LEFT.start])
    records = np.memmap(path, np.uint8, "r", offset, (nodes, len(RECORD)))

    def numbers(place: slice) -> npt.NDArray[np.int32]:
        return np.asarray((records[:, place] - np.uint8(ord("0"))) @ POWERS)

    own, positions = np.arange(1, nodes + 1), np.zeros(nodes + 1, np.int64)
    positions[numbers(OUTPUT)] = own
    return bool(positions[1:].all()) and all((positions[numbers(read)] < own).all() for read in (LEFT, RIGHT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int)
    parser.add_argument("output", type=Path)
    given = parser.parse_args()
    write(given.output, given.nodes)


if __name__ == "__main__":
    main()
