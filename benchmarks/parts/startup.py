"""Whole commands on one small model, and what `--help` and `status` import."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.fleet_parts import temporary_fleet
from benchmarks.processes import Timing, time_command
from benchmarks.settings import PATIENCE, SMALL_MODEL, Settings

PACKAGES = ("onnxsim", "onnxslim")
OURS, THEIRS = "burnish optimize --no-verify", "onnxsim"
CONVERTING = (OURS, "burnish optimize", THEIRS, "onnxslim")
HEAVY = {"onnx", "onnxruntime", "numba"}


@dataclass
class Figures:
    timings: dict[str, Timing]
    heavy_imports: dict[str, list[str]]


def heavy_imports(command: list[str | Path]) -> list[str]:
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.run(command, env=environment, capture_output=True, timeout=PATIENCE, check=True).stderr
    return sorted(HEAVY & {line.rpartition("|")[2].strip() for line in log.decode().splitlines()})


def measure(settings: Settings) -> Figures:
    commands: dict[str, list[str | Path]] = {
        name: [*name.split(), SMALL_MODEL, settings.scratch / "result.onnx"] for name in CONVERTING
    }
    with temporary_fleet() as fleet:
        light: dict[str, list[str | Path]] = {
            "burnish --help": ["burnish", "--help"],
            "burnish status": ["burnish", "status", "--redis-url", fleet.redis.url],
        }
        rounds = [
            {name: time_command(command) for name, command in (commands | light).items()}
            for _ in range(settings.size(5, quick=2))
        ]
        # A failure counts as the least, so that it shows.
        best = {
            name: min((each[name] for each in rounds), key=lambda t: t.seconds or 0) for name in rounds[0]
        }
        return Figures(best, {name: heavy_imports(command) for name, command in light.items()})


def present(figures: Figures) -> Findings:
    theirs = figures.timings[THEIRS]
    rows = [
        {
            "Command": f"`{name}`",
            "Time": show.taken(timing),
            "Speed against onnxsim": show.speed_up_text(timing, theirs) * name.startswith("burnish optimize"),
        }
        for name, timing in figures.timings.items()
    ]
    imports = [
        f"`{name}` imports {', '.join(found)}." for name, found in figures.heavy_imports.items() if found
    ]
    return Findings(
        [show.table(rows), *imports, *show.failures(figures.timings.items())],
        [
            Target(
                "One small model: no slower than the `onnxsim` command",
                show.at_least(show.speed_up(figures.timings[OURS], theirs), 1),
            ),
            Target("`--help` and `status` import neither onnx, onnxruntime nor Numba", not imports),
        ],
    )
