"""Inference time in onnxruntime with all of its own optimizations, before and after."""

import math
import random
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import findings as show
from benchmarks.findings import Chart, Findings, Target
from benchmarks.optimizers import with_burnish
from benchmarks.processes import Child
from benchmarks.samples import Feed, Sample, count_nodes, samples, session
from benchmarks.settings import PATIENCE, Settings

PACKAGES = ("onnxruntime",)
FEWEST_TRIALS, MOST_TRIALS, SECONDS_OF_TRIALS = 3, 7, 10
FEWEST_ROUNDS, SECONDS_OF_ROUNDS = 6, 0.3
SECONDS_OF_A_TURN = 0.002
LEAST_NOISE = 0.01


@dataclass
class Latency:
    trials: list[dict[str, float]]
    """Seconds for each variant: before, control (the original again), after and, in experiments, default."""
    nodes_run: dict[str, int]
    """What onnxruntime's own optimizer leaves of each."""

    def seconds(self, variant: str) -> float:
        return median(trial[variant] for trial in self.trials)

    def against(self, variant: str) -> float:
        return median(trial["after"] / trial[variant] for trial in self.trials)

    @property
    def noise(self) -> float:
        return max(LEAST_NOISE, *(abs(trial["control"] / trial["before"] - 1) for trial in self.trials))

    def is_slower_than(self, variant: str) -> bool:
        return self.against(variant) > 1 + self.noise

    def cell(self, variant: str) -> str:
        return show.times(self.against(variant), loss=self.is_slower_than(variant))


Figures = dict[str, Latency]


def trial(variants: dict[str, Path], feed: Feed, rng: random.Random) -> dict[str, float]:
    """Each trial has new sessions, since two of one model differ by where their memory happens to lie."""
    order = rng.sample(list(variants), len(variants))
    sessions = {name: session(variants[name], optimized=True) for name in order}

    def turn(name: str, runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            sessions[name].run(None, feed)
        return (time.perf_counter() - started) / runs

    runs = math.ceil(SECONDS_OF_A_TURN / min(turn(name, 1) for name in order * 2))
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + SECONDS_OF_ROUNDS
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append({name: turn(name, runs) for name in rng.sample(order, len(order))})
    # Ratios within a round are free of the machine's slow drifts.
    before = median(each["before"] for each in rounds)
    return {name: before * median(each[name] / each["before"] for each in rounds) for name in variants}


def compare(sample: Sample, settings: Settings) -> Latency:
    variants = {"before": sample.path, "after": settings.scratch / "after.onnx"}
    with_burnish(sample.path, variants["after"], skip=settings.skip, enable=settings.enable)
    if settings.pass_flags:
        variants["default"] = settings.scratch / "default.onnx"
        with_burnish(sample.path, variants["default"])
    latency, as_run = Latency([], {}), settings.scratch / "as-run.onnx"
    for name, path in variants.items():
        session(path, optimized=True, save_to=as_run)
        latency.nodes_run[name] = count_nodes(as_run)
    rng, deadline = random.Random(0), time.perf_counter() + SECONDS_OF_TRIALS
    while len(latency.trials) < (MOST_TRIALS if time.perf_counter() < deadline else FEWEST_TRIALS):
        latency.trials.append(trial(variants | {"control": sample.path}, sample.feeds[-1], rng))
    return latency


def measure(settings: Settings) -> Figures:
    figures = {}
    with Child() as child:
        for sample in samples(settings):
            figures[sample.name], outcome = child.attempt(PATIENCE, compare, sample, settings)
            if outcome.failure:
                raise RuntimeError(f"{sample.name}: {outcome.failure}")
    return figures


def row(name: str, latency: Latency) -> dict[str, str]:
    cells = {
        "Model": name,
        "Nodes run before": show.count(latency.nodes_run["before"]),
        "Nodes run after": show.count(latency.nodes_run["after"]),
        "Before": show.duration(latency.seconds("before")),
        "After": show.duration(latency.seconds("after")),
        "After / before": latency.cell("before"),
        "Noise": f"±{latency.noise:.1%}",
    }
    if "default" in latency.nodes_run:
        cells["Nodes run, default passes"] = show.count(latency.nodes_run["default"])
        cells["After / default passes"] = latency.cell("default")
    return cells


def present(figures: Figures) -> Findings:
    ratios = {name: latency.against("before") for name, latency in figures.items()}
    slowed = any(latency.is_slower_than("before") for latency in figures.values())
    return Findings(
        [show.table([row(name, latency) for name, latency in figures.items()])],
        [Target("No model runs slower by more than the noise", not slowed)],
        {"latency": Chart("Inference time, after / before (lower is better)", ratios, False)},
    )
