"""The level sort on a GPU, beside the CPU (runs benchmarks/sort.py --gpu)."""

from benchmarks.findings import Findings
from benchmarks.parts.sort import Figures, run_script
from benchmarks.settings import Settings

PACKAGES = ("numba",)


def measure(settings: Settings) -> Figures:
    return run_script(settings, "--gpu")


def present(figures: Figures) -> Findings:
    return Findings([f"Measured on: {figures.gpu}.", *figures.blocks()])
