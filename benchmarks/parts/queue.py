"""What a job costs in Redis, and the fleet that one server can feed (runs benchmarks/throughput.py)."""

import json
import subprocess
import sys
from dataclasses import dataclass

from benchmarks import findings as show
from benchmarks.findings import GIB, Findings, Target
from benchmarks.settings import PATIENCE, Settings

PACKAGES = ("celery", "redis")
REDIS_LOAD = 0.5
"""The share of its one core that Redis should use, which leaves room for bursts."""
JOB_SECONDS = (0.1, 1, 10, 60)


@dataclass
class Figures:
    costs: dict[str, float]
    checks: dict[str, bool]


def measure(settings: Settings) -> Figures:
    return run_script("throughput", jobs=settings.size(10_000, quick=5000))


def run_script(name: str, **flags: int) -> Figures:
    command = [sys.executable, "-m", f"benchmarks.{name}", "--json"]
    command += [f"--{flag}={value}" for flag, value in flags.items()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
    if not ended.stdout:  # Its exit status also tells of a missed target.
        raise RuntimeError(ended.stderr)
    costs = json.loads(ended.stdout)
    return Figures(checks=costs.pop("checks"), costs=costs)


def targets(figures: Figures) -> list[Target]:
    return [Target(claim[0].upper() + claim[1:], met) for claim, met in figures.checks.items()]


def fleet_row(costs: dict[str, float], job_seconds: float) -> dict[str, str]:
    busy = costs["redis_cpu_microseconds_per_job"] / job_seconds
    engines = REDIS_LOAD * 1e6 / (busy + costs["redis_microseconds_per_second_of_an_idle_worker"])
    return {
        "A job takes": f"{job_seconds:g} s",
        f"Engines that keep Redis {REDIS_LOAD:.0%} busy": f"{float(f'{engines:.2g}'):,.0f}",
        "Their jobs a second": f"{float(f'{engines / job_seconds:.2g}'):,.0f}",
    }


def present(figures: Figures) -> Findings:
    costs = figures.costs
    lines = {
        "Jobs submitted a second": costs["submitted_per_second"],
        f"Jobs done a second, by {costs['engines']:.0f} engines": costs["jobs_per_second"],
        "Empty tasks a second in bare Celery, with as many processes": costs["bare_celery_jobs_per_second"],
        "Redis's CPU time for a job, in µs": costs["redis_cpu_microseconds_per_job"],
        "Redis's time for an idle worker, in µs a second": costs[
            "redis_microseconds_per_second_of_an_idle_worker"
        ],
        "Redis's memory for a queued job, in bytes": costs["redis_bytes_per_queued_job"],
        "Redis's memory for an ended job, in bytes": costs["redis_bytes_per_ended_job"],
        "Jobs that fit in 1 GiB": round(
            GIB / max(costs["redis_bytes_per_queued_job"], costs["redis_bytes_per_ended_job"]), -4
        ),
    }
    rows = [
        {f"{costs['jobs']:,.0f} empty jobs": what, "": f"{figure:,.0f}"} for what, figure in lines.items()
    ]
    return Findings(
        [show.table(rows), show.table([fleet_row(costs, seconds) for seconds in JOB_SECONDS])],
        targets(figures),
    )
