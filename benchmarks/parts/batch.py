"""120 small models through `burnish run`, beside `xargs -P2 onnxsim`."""

import os
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.fleet_parts import program
from benchmarks.processes import Timing, time_command
from benchmarks.settings import EXPORTED, PATIENCE, Settings

PACKAGES = ("onnxsim", "celery")
OURS, VERIFIED = "burnish run --concurrency 2 --no-verify", "burnish run --concurrency 2"
THEIRS = "xargs -P2 -n2 onnxsim"
TARGET = 10


@dataclass
class Run:
    timing: Timing
    results: int


@dataclass
class Figures:
    models: int
    runs: dict[str, Run]


def write_variants(folder: Path, models: int) -> list[Path]:
    """The exported models in turn, each time with other weights, so that no result can be reused."""
    folder.mkdir()
    for index, path in enumerate(islice(cycle(sorted(EXPORTED.glob("*.onnx"))), models)):
        model = onnx.load(path)
        model.model_version = index
        for weight in model.graph.initializer:
            values = numpy_helper.to_array(weight)
            if values.ndim > 1 and values.size > 16 and values.dtype.kind == "f":
                scaled = np.asarray(values * (1 + index / 1000), values.dtype)
                weight.CopyFrom(numpy_helper.from_array(scaled, weight.name))
        onnx.save(model, folder / f"{index:03}-{path.name}")
    return sorted(folder.iterdir())


def run(command: str, sources: list[Path], out: Path, settings: Settings, limit: float = PATIENCE) -> Run:
    out.mkdir()
    if command == THEIRS:
        pairs = b"\0".join(os.fsencode(path) for each in sources for path in (each, out / each.name))
        timing = time_command(["xargs", "-0", *command.split()[1:]], limit, pairs)
    else:
        timing = time_command(
            [*command.split(), *settings.pass_flags, sources[0].parent, "--out", out], limit
        )
    return Run(timing, len(list(out.glob("*.onnx"))))


def measure(settings: Settings) -> Figures:
    program("redis-server", "valkey-server")  # Without one, `burnish run` would skip the queue.
    sources = write_variants(settings.scratch / "models", settings.size(120, quick=4))
    warm_up = write_variants(settings.scratch / "warm-up", 2)
    runs: dict[str, Run] = {}
    for index, command in enumerate((OURS, VERIFIED, THEIRS)):
        run(command, warm_up, settings.scratch / f"warm-up-{index}", settings)
        limit = PATIENCE
        if command == THEIRS:  # It is never cut off so early that the target stays undecided.
            limit = max(4 * settings.time_limit, round(1.5 * TARGET * (runs[OURS].timing.seconds or 0)))
        runs[command] = run(command, sources, settings.scratch / f"out-{index}", settings, limit)
    return Figures(len(sources), runs)


def present(figures: Figures) -> Findings:
    timings = {command: each.timing for command, each in figures.runs.items()}
    rows = [
        {
            "Command": f"`{command}`",
            "Results": f"{each.results} of {figures.models}",
            "Time": show.taken(each.timing),
            "Speed against onnxsim": show.speed_up_text(each.timing, timings[THEIRS]) * (command != THEIRS),
        }
        for command, each in figures.runs.items()
    ]
    met = show.at_least(show.speed_up(timings[OURS], timings[THEIRS]), TARGET)
    return Findings(
        [show.table(rows), *show.failures(timings.items())],
        [Target(f"120 models: {TARGET} times as fast as `xargs -P2 onnxsim`", met)],
    )
