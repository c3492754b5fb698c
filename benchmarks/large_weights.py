"""The memory that a conversion of 2.5 GiB of external weights takes, and whether its outputs stay.

python -m benchmarks.large_weights [--layers N] [--json]

Anonymous memory is what the system cannot page back to a file. It is sampled every millisecond, on Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper

from benchmarks.fleet_parts import conclude
from tests.pipeline.samples import normal, run

MIB = 2**20
WIDTH = 4096
MOST_MEBIBYTES = 512


def write_model(path: Path, layers: int) -> None:
    """Every other weight is read through a Transpose, so half the result's weights are computed."""
    nodes, weights = [], []
    with path.with_name("weights.bin").open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", dims=[WIDTH, WIDTH], data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            elements = normal(WIDTH, WIDTH, seed=layer) / np.float32(WIDTH**0.5)
            for key, value in (
                ("location", "weights.bin"),
                ("offset", file.tell()),
                ("length", elements.nbytes),
            ):
                weight.external_data.add(key=key, value=str(value))
            file.write(elements.data)
            weights.append(weight)
            nodes += [
                helper.make_node("Transpose" if layer % 2 else "Identity", [weight.name], [f"v{layer}"]),
                helper.make_node("MatMul", [f"x{layer}", f"v{layer}"], [f"h{layer}"]),
                helper.make_node("Tanh", [f"h{layer}"], [f"x{layer + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["n", WIDTH]) for at in (0, layers)
    )
    graph = helper.make_graph(nodes, "large", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def convert(source: Path, target: Path, *flags: str) -> tuple[dict, int]:
    """The report, and the peak of anonymous memory."""
    command = [sys.executable, "-m", "burnish", "optimize", source, target, *flags]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.001)
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(target.with_name(f"{target.name}.json").read_text()), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40, help="of 64 MiB each")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="large-weights-") as folder:
        source, target = Path(folder) / "model.onnx", Path(folder) / "out" / "model.onnx"
        write_model(source, given.layers)
        report, peak = convert(source, target, "--no-verify")
        [before], [after] = (run(path, x0=normal(2, WIDTH)) for path in (source, target))
        verified, verified_peak = convert(source, target)

    conclude(
        {
            "source_mebibytes": report["source"]["bytes"] // MIB,
            "result_mebibytes": report["result"]["bytes"] // MIB,
            "nodes_before": report["source"]["nodes"],
            "nodes_after": report["result"]["nodes"],
            "peak_anonymous_mebibytes": peak // MIB,
            "peak_anonymous_mebibytes_with_verification": verified_peak // MIB,
        },
        {
            f"within {MOST_MEBIBYTES} MiB of anonymous memory": peak <= MOST_MEBIBYTES * MIB,
            "the same outputs": bool(before.any()) and np.allclose(after, before, rtol=1e-4, atol=1e-6),
            "verified, with one model in memory at a time": verified["verification"]["status"] == "verified"
            and verified_peak <= report["source"]["bytes"] + MOST_MEBIBYTES * MIB,
        },
        given.json,
    )


if __name__ == "__main__":
    main()
