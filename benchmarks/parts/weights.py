"""A model with 420 MB of weights: time and memory beside onnxsim."""

from dataclasses import dataclass

from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.processes import Contender, Timing
from benchmarks.samples import write_biggraph
from benchmarks.settings import Settings

PACKAGES = ("onnxsim",)
REPEATS = 3


@dataclass
class Figures:
    file_bytes: int
    burnish: Timing
    onnxsim: Timing


def measure(settings: Settings) -> Figures:
    source = settings.scratch / "source.onnx"
    write_biggraph(source, 2700, width=settings.size(1024, quick=64))
    timings = []
    for contender in (Contender("burnish", options=settings.passes), Contender("onnxsim")):
        with contender:
            timings.append(contender.time(source, settings.scratch / f"{contender.name}.onnx", REPEATS))
    return Figures(source.stat().st_size, *timings)


def present(figures: Figures) -> Findings:
    ours, theirs = figures.burnish, figures.onnxsim
    timings = [("burnish", ours), ("onnxsim", theirs)]
    speed = show.speed_up(ours, theirs)
    thrift = show.ratio(theirs.anonymous_bytes, ours.anonymous_bytes) if speed else None
    heading = f"A file of {figures.file_bytes / 1e6:,.0f} MB"
    rows = [
        {
            heading: name,
            "Time": show.taken(timing),
            "Peak anonymous memory": show.mebibytes(timing.anonymous_bytes),
            "With mapped files": show.mebibytes(timing.resident_bytes),
        }
        for name, timing in timings
    ]
    ratios = {
        heading: "onnxsim / burnish",
        "Time": show.speed_up_text(ours, theirs),
        "Peak anonymous memory": show.times(thrift, loss=not show.at_least(thrift, 1)),
    }
    return Findings(
        [show.table([*rows, ratios]), *show.failures(timings)],
        [
            Target("4 times as fast as onnxsim", show.at_least(speed, 4)),
            Target("At most a quarter of onnxsim's anonymous memory", show.at_least(thrift, 4)),
        ],
    )
