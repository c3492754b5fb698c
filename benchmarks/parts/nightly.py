"""A second `burnish run` over 3,000 unchanged models, beside the first."""

import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import onnx

from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.fleet_parts import program
from benchmarks.processes import Timing, time_command
from benchmarks.settings import EXPORTED, Settings

PACKAGES = ("celery",)
TARGET = 5
SMALLEST = ("script_ifloop_ts.onnx", "sklearn_pipeline.onnx")
"""The less a conversion costs, the harder the target is."""


@dataclass
class Night:
    timing: Timing
    converted: int
    skipped: int


@dataclass
class Figures:
    first: Night
    second: Night


def write_zoo(folder: Path, models: int) -> Path:
    folder.mkdir()
    for index, model in enumerate(islice(cycle(onnx.load(EXPORTED / name) for name in SMALLEST), models)):
        model.model_version = index
        onnx.save(model, folder / f"{index:04}.onnx")
    return folder


def run(zoo: Path, out: Path, settings: Settings) -> Night:
    earlier = set(out.glob("_batches/*/summary.json"))
    timing = time_command(["burnish", "run", zoo, "--out", out, "--concurrency", "2", *settings.pass_flags])
    totals = {"done": 0, "skipped": 0}
    for summary in set(out.glob("_batches/*/summary.json")) - earlier:
        totals = json.loads(summary.read_text())["totals"]
    return Night(timing, totals["done"] - totals["skipped"], totals["skipped"])


def measure(settings: Settings) -> Figures:
    program("redis-server", "valkey-server")  # Without one, `burnish run` would skip the queue.
    zoo, out = write_zoo(settings.scratch / "zoo", settings.size(3000, quick=4)), settings.scratch / "out"
    return Figures(run(zoo, out, settings), run(zoo, out, settings))


def present(figures: Figures) -> Findings:
    nights = {"First": figures.first, "Second": figures.second}
    speed_up = show.speed_up(figures.second.timing, figures.first.timing)
    rows = [
        {
            "Run": name,
            "Converted": show.count(night.converted),
            "Up to date": show.count(night.skipped),
            "Time": show.taken(night.timing),
            "Speed against the first": show.times(speed_up) if night is figures.second else "",
        }
        for name, night in nights.items()
    ]
    met = show.at_least(speed_up, TARGET) and figures.second.skipped == figures.first.converted
    return Findings(
        [show.table(rows), *show.failures((name, night.timing) for name, night in nights.items())],
        [Target("3,000 unchanged models: at most a fifth of the first run's time", met)],
    )
