"""The memory of `burnish sort` on a shuffled model of ten million nodes."""

from dataclasses import dataclass

from benchmarks import findings as show
from benchmarks import hugegraph
from benchmarks.findings import GIB, Findings, Target
from benchmarks.processes import Timing, time_command
from benchmarks.settings import Settings

PACKAGES = ("numba",)


@dataclass
class Figures:
    nodes: int
    file_bytes: int
    timing: Timing


def measure(settings: Settings) -> Figures:
    nodes = settings.size(10_000_000, quick=50_000)
    source, result = settings.scratch / "source.onnx", settings.scratch / "result.onnx"
    hugegraph.write(source, nodes)
    timing = time_command(["burnish", "sort", source, result, "--device", "cpu"])
    if timing.seconds and not hugegraph.is_sorted(result, nodes):
        timing.seconds, timing.failure = None, "the order is wrong"
    return Figures(nodes, source.stat().st_size, timing)


def present(figures: Figures) -> Findings:
    timing = figures.timing
    row = {
        "Nodes": show.count(figures.nodes),
        "File": show.mebibytes(figures.file_bytes),
        "Peak memory, with mapped files": show.mebibytes(timing.resident_bytes),
        "Peak anonymous memory for each node": f"{timing.anonymous_bytes / figures.nodes:,.0f} bytes",
    }
    return Findings(
        [show.table([row], text_columns=0), *show.failures([("burnish sort", timing)])],
        [Target("10M nodes are sorted in 6 GiB", not timing.failure and timing.resident_bytes <= 6 * GIB)],
    )
