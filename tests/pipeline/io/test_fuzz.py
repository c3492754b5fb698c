"""Damaged files against our own reader, with the protobuf library as the oracle.

For a long run: FUZZ_CASES=50000 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) pytest THIS_FILE
"""

import os
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from burnish import BurnishError
from burnish.kernels import jit
from burnish.pipeline.driver.local_files import convert_file
from burnish.pipeline.driver.overview import overview
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.wire import fields as wire
from burnish.pipeline.options import Options
from tests.pipeline.samples import MODELS, normal, parse
from tests.pipeline.sorts import sort_file

CASES = int(os.environ.get("FUZZ_CASES", 600))
pytestmark = pytest.mark.timeout(60 + CASES // 10)


def model_with_everything():
    model = parse(
        """g (float[n, 4] x, bool flag, float[4] bias) => (float[n, 4] y, string[2] words)
            <float[4] bias = {1, 2, 3, 4}, int64[2] shape = {-1, 4}, float[n, 4] a> {
            [call] a = local.Scale<by = 2.0>(x)
            words = Constant<value = string[2] {"a", "b"}>()
            one = Constant<value_float = 1.0>()
            b = Reshape(a, shape)
            c = Clip(b, "", one)
            d = vendor.Warp<table = float[2] {1, 2}, modes = ["x"]>(c, sparse)
            y = If(flag) <
                then_branch = yes () => (float[n, 4] p) { p = Add(d, bias) },
                else_branch = no () => (float[n, 4] q) <float[1] k = {3}> { r = MatMul(c, w) q = Mul(r, k) }
            >
        }
        <domain: "local", opset_import: ["": 17]> Scale <by> (v) => (z) {
            k = Constant<value_float: float = @by>()
            z = Mul(v, k)
        }""",
        w=normal(4, 4),
    )
    values, indices = numpy_helper.from_array(normal(1), "sparse"), numpy_helper.from_array(np.array([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    model.graph.node[0].metadata_props.add(key="made by", value="a test")
    return model.SerializeToString()


SEEDS = [model_with_everything()] * 15 + [
    path.read_bytes() for path in sorted((MODELS / "traps").glob("*.onnx")) if path.stat().st_size < 3000
]


def damage_bytes(data, draw):
    at, other = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
    odd = draw.choice(
        [b"\x00", b"\x7f", b"\x80", b"\xff" * 9 + b"\x01", b"\xff\xff\xff\xff\x07", draw.randbytes(1)]
    )
    return draw.choice(
        [
            data[:at],
            data[:at] + odd + data[at + 1 :],
            data[:at] + odd + data[at:],
            data[:at] + data[at + 1 :],
            data[:at] + data[other : other + 8] + data[at + 8 :],
        ]
    )


def damage_field(data, draw):
    """Changes one field at some depth and mends the lengths around it, so the reader gets that far."""
    try:
        fields = list(wire.walk(memoryview(data), (0, len(data))))
    except wire.DamagedError:
        fields = []
    if not fields:
        return damage_bytes(data, draw)
    [(tag, (start, end), payload)] = draw.choices(
        fields, [(end - start) ** 0.7 for _, (start, end), _ in fields]
    )
    before, record, after, content = data[:start], data[start:end], data[end:], data[slice(*payload)]
    if tag & 7 == wire.DELIMITED and draw.random() < 0.85:
        return before + wire.field(tag, damage_field(content, draw)) + after
    number = draw.choice([0, 1, 2, 3, 7, 16, 99, 2**31, 2**63, 2**64 - 1])
    return draw.choice(
        [
            before + after,
            before + record * 2 + after,
            before + after + record,
            before + wire.field(wire.tag(draw.randrange(1, 26)), content) + after,
            before + wire.varint(tag & ~7) + wire.varint(number) + after,
            before + damage_bytes(record, draw) + after,
        ]
    )


def damaged_files(seed, count):
    for case in range(count):
        draw = random.Random(f"{seed} {case}")
        data = draw.choice(SEEDS)
        for _ in range(draw.choice([1, 1, 2, 4])):
            data = draw.choice([damage_bytes, damage_field, damage_field, damage_field])(data, draw)
        yield case, data


def use_compiled_loops(monkeypatch, compiled):
    monkeypatch.setattr(jit, "STEPS_WORTH_LOADING", 0 if compiled else 10**18)
    monkeypatch.setattr(jit, "_interpreted_steps", 0)


def our_nodes(columns, graph=0):
    names = columns.names()
    return [
        (
            columns.operators[columns.operator_ids[row]].proto.op_type,
            [names[value] for value in columns.reads.of(row)],
            [names[value] for value in columns.writes.of(row)],
            [our_nodes(columns.inner, inner) for inner in range(*columns.subgraph_offsets[row : row + 2])]
            if columns.inner
            else [],
        )
        for row in np.flatnonzero(columns.node_graphs == graph)
    ]


def library_nodes(graph):
    return [
        (
            node.op_type,
            list(node.input),
            list(node.output),
            [library_nodes(g) for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)],
        )
        for node in graph.node
    ]


def read(data):
    try:
        stored = StoredModel(memoryview(data), Path("model.onnx"))
        return [our_nodes(body) for body in (stored.graph, *(each.body for each in stored.functions))]
    except BurnishError as error:
        return str(error)


def test_what_the_reader_accepts_it_reads_as_protobuf_does(monkeypatch):
    compared = refused = 0
    for case, data in damaged_files("read", CASES):
        # Interpreted, an index past the buffer raises; compiled, the answer must be the same.
        use_compiled_loops(monkeypatch, False)
        ours = read(data)
        use_compiled_loops(monkeypatch, True)
        assert read(data) == ours, case
        refused += isinstance(ours, str)
        with suppress(DecodeError):
            model = onnx.ModelProto.FromString(data)
            if not isinstance(ours, str):
                assert ours == [*map(library_nodes, (model.graph, *model.functions))], case
                compared += 1
    assert min(compared, refused) > CASES // 8


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scan_stays_within_its_message(monkeypatch, compiled):
    use_compiled_loops(monkeypatch, compiled)
    for case, data in damaged_files("scan", CASES):
        # What follows would complete any field that the message leaves open.
        padded = memoryview(b"\x01" * 16 + data + b"\x01" * 300)
        with suppress(wire.DamagedError):
            fields = wire.scan(padded, np.array([16], np.int32), np.array([16 + len(data)], np.int32))
            assert [*fields.record_start, 16 + len(data)] == [16, *fields.end], case
            assert ((fields.record_start < fields.start) & (fields.start <= fields.end)).all(), case


def parses(data):
    with suppress(DecodeError):
        return onnx.ModelProto.FromString(data) is not None
    return False


JOBS = {
    "convert": lambda source, target: convert_file(source, target, Options(verify=False, explain=True)),
    "requests": lambda source, target: convert_file(
        source, target, Options(verify=False, opset=18, fp16=True)
    ),
    "verify": lambda source, target: convert_file(source, target, Options()),
    "sort": lambda source, target: sort_file(source, target, Options(order="dfs")),
    "inspect": lambda source, target: overview(source),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_on_a_damaged_file_ends_in_a_model_or_a_message(job, tmp_path):
    source, target, succeeded = tmp_path / "in.onnx", tmp_path / "out.onnx", 0
    for case, data in damaged_files(job, CASES // 4):
        source.write_bytes(data)
        target.unlink(missing_ok=True)
        try:
            JOBS[job](source, target)
            succeeded += 1
            # A sort copies all but the order unread, damage included.
            if target.exists() and (job != "sort" or parses(data)):
                assert parses(target.read_bytes()), case
        except BurnishError:
            assert not target.exists(), case
        except Exception as error:
            error.add_note(f"case {case}")
            raise
    assert succeeded > CASES // 40
