"""Time at 10,000 and 100,000 nodes, on shapes that tempt quadratic code."""

from dataclasses import dataclass

import onnx

from benchmarks import awkward
from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.processes import Contender, Timing
from benchmarks.settings import Settings

PACKAGES = ()
REPEATS = 3
MOST_GROWTH = 15


@dataclass
class Figures:
    sizes: tuple[int, int]
    shapes: dict[str, list[Timing]]


def measure(settings: Settings) -> Figures:
    size = settings.size(10_000, quick=100)
    figures = Figures((size, 10 * size), {shape: [] for shape in awkward.SHAPES})
    source, result = settings.scratch / "source.onnx", settings.scratch / "result.onnx"
    with Contender("burnish", options=settings.passes) as contender:
        # The larger go first: they load the compiled loops, so that both sizes run the same code.
        for n in reversed(figures.sizes):
            for shape, timings in figures.shapes.items():
                onnx.save(awkward.make(shape, n), source)
                timings.insert(0, contender.time(source, result, REPEATS))
    return figures


def present(figures: Figures) -> Findings:
    growth = {
        name: show.ratio(large.seconds, small.seconds) for name, (small, large) in figures.shapes.items()
    }
    linear = {name: show.at_most(factor, MOST_GROWTH) for name, factor in growth.items()}
    rows = [
        {
            "Shape": name,
            **{f"n = {n:,}": show.taken(timing) for n, timing in zip(figures.sizes, timings, strict=True)},
            "Growth": show.times(growth[name], loss=not linear[name]),
        }
        for name, timings in figures.shapes.items()
    ]
    failures = show.failures((name, timing) for name, timings in figures.shapes.items() for timing in timings)
    claim = f"Ten times the nodes take at most {MOST_GROWTH} times as long, on every shape"
    return Findings([show.table(rows), *failures], [Target(claim, all(linear.values()))])
