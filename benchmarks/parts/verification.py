"""How many planted faults verification finds, and its time and memory beside the last release's."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnxsim

import burnish
from benchmarks import findings as show
from benchmarks.findings import Findings, Target
from benchmarks.mutations import FAULTS, planted_faults
from benchmarks.processes import time_command
from benchmarks.samples import samples
from benchmarks.settings import EXPORTED, ROOT, SMALL_MODEL, Settings

PACKAGES = ("onnxruntime", "onnxsim")
USES_CORPUS = True
TIMED = ("minilm", "resnet50", "distilgpt2_kv", "whisper_encoder", "whisper_merged")
TIMING = """
import burnish, json, sys
burnish.optimize(sys.argv[1])
reports = [burnish.optimize(sys.argv[2]).report for _ in range(5)]
print(json.dumps([min(each.seconds["verify"] for each in reports), reports[0].verification.runs]))
"""


@dataclass
class Cost:
    seconds: float
    sets: int


@dataclass
class Figures:
    faults: dict[str, tuple[int, int]]
    """By kind: how many were found, and how many mattered."""
    alarms: list[str]
    """The models whose result from onnxsim was not verified."""
    models: int
    costs: dict[str, tuple[Cost, Cost]]
    """Ours, and the release's."""
    input_bytes: int
    peak_bytes: int


def measure(settings: Settings) -> Figures:
    exported = list(json.loads((EXPORTED / "cases.json").read_text()))
    names = [name for name in settings.models or exported if name in exported]
    names = names[:1] if settings.quick else names
    faults: dict[str, tuple[int, int]] = {}
    alarms = []
    for sample in samples(replace(settings, folder=None, models=tuple(names))) if names else ():
        for outcome in planted_faults(sample, settings.scratch, len(FAULTS) * settings.size(4, quick=1)):
            caught, total = faults.get(outcome.fault, (0, 0))
            faults[outcome.fault] = caught + outcome.caught, total + 1
        if burnish.compare(sample.path, onnxsim.simplify(onnx.load(sample.path))[0]).status != "verified":
            alarms.append(sample.name)
    return Figures(faults, alarms, len(names), _costs(settings), *_memory(settings))


def _costs(settings: Settings) -> dict[str, tuple[Cost, Cost]]:
    sources = {}
    if settings.corpus and not settings.quick:
        wanted = [name for name in TIMED if name in (settings.models or TIMED)]
        sources = {name: settings.corpus / name / f"{name}.onnx" for name in wanted}
    costs = {}
    for name, source in sources.items():
        # Away from its .npz files, which the release would not use.
        alone = Path(shutil.copy(source, settings.scratch / "alone.onnx"))
        costs[name] = _cost(ROOT, alone), _cost(settings.release, alone)
    return costs


def _cost(tree: Path, model: Path) -> Cost:
    # The release always ran onnxruntime on two threads.
    variables = os.environ | {"PYTHONPATH": str(tree / "src"), "BURNISH_THREADS": "2"}
    command = [sys.executable, "-c", TIMING, str(SMALL_MODEL), str(model)]
    return Cost(*json.loads(subprocess.run(command, env=variables, capture_output=True, check=True).stdout))


def _memory(settings: Settings) -> tuple[int, int]:
    side, path = settings.size(5792, quick=64), settings.scratch / "relu.onnx"
    graph = f"g (float[1, 3, {side}, {side}] x) => (float[1, 3, {side}, {side}] y) {{ y = Relu(x) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), path)
    timing = time_command(["burnish", "optimize", path, path.with_stem("result"), "--require-verified"])
    if timing.failure:
        raise RuntimeError(timing.failure)
    return 4 * 3 * side * side, timing.resident_bytes


def present(figures: Figures) -> Findings:
    blocks, targets = [], []
    if figures.faults:
        caught, total = map(sum, zip(*figures.faults.values(), strict=True))
        rows = {**dict(sorted(figures.faults.items())), "all": (caught, total)}
        blocks += [
            show.table(
                [{"Planted fault": k, "That matter": n, "Mismatches": c} for k, (c, n) in rows.items()]
            ),
            f"onnxsim's results for the same {figures.models} models raised {len(figures.alarms)} alarms.",
        ]
        targets += [
            Target("At least 95% of the planted faults that matter are mismatches", caught >= 0.95 * total),
            Target("onnxsim's results raise no alarm", not figures.alarms),
        ]
    if figures.costs:
        blocks.append(show.table([_row(name, *pair) for name, pair in figures.costs.items()]))
        slowest = max(ours.seconds / theirs.seconds for ours, theirs in figures.costs.values())
        targets.append(Target("Verification takes at most 1.5 times as long as in 0.1.0", slowest <= 1.5))
    times = figures.peak_bytes / figures.input_bytes
    blocks.append(
        f"Verifying one Relu on an input of {show.mebibytes(figures.input_bytes)} peaks at "
        f"{show.mebibytes(figures.peak_bytes)}, or {show.times(times)} the input."
    )
    return Findings(
        blocks, [*targets, Target("A large input is verified in under 6 times its size", times < 6)]
    )


def _row(name: str, ours: Cost, theirs: Cost) -> dict[str, object]:
    return {
        "Model": name,
        "Input sets": ours.sets,
        "Verification": show.duration(ours.seconds),
        "In 0.1.0, with two sets": show.duration(theirs.seconds),
        "Ratio": show.times(ours.seconds / theirs.seconds),
    }
