"""Measures from which size on this host's GPU sorts faster than its CPU."""

import time
from collections.abc import Sequence

import numpy as np

from burnish.kernels import devices, thresholds
from burnish.kernels.edges import MAX_EDGES, Ids
from burnish.kernels.sort import toposort
from burnish.kernels.threads import set_thread_budget, thread_budget
from burnish.kernels.thresholds import Thresholds

SIZES: list[int] = [thresholds.FEWEST_EDGES * 4**step for step in range(6)]
NEVER = MAX_EDGES + 1

_REPEATS = 3
_LEVELS = 100


def measure_break_even() -> dict[int, Thresholds]:
    """The thresholds against one CPU thread and against the whole budget.

    It times the start of CUDA too, so it belongs in a process of its own. Raises DeviceError.
    """
    started = time.perf_counter()
    devices.check_gpu()
    start_seconds, budget = time.perf_counter() - started, thread_budget()
    # The largest goes first, so that all run compiled.
    graphs = [_wide_graph(edges) for edges in reversed(SIZES)]
    on_gpu, measured = [_seconds(graph, "cuda") for graph in graphs], {}
    for threads in sorted({1, budget}):
        set_thread_budget(threads)
        gains = [_seconds(graph, "cpu") - seconds for graph, seconds in zip(graphs, on_gpu, strict=True)][
            ::-1
        ]
        measured[threads] = Thresholds(size_that_gains(0, gains), size_that_gains(start_seconds, gains))
    return measured


def store_and_describe(measured: dict[int, Thresholds]) -> str:
    """Makes `auto` go by a measurement, and says what that means for the GPU."""
    warm, cold = measured[max(measured)]
    found = f"is faster than the CPU from {warm:,} edges on" if warm < NEVER else "is not faster than the CPU"
    if cold < NEVER:
        found += f", or from {cold:,} if CUDA must be started first"
    try:
        thresholds.store(measured)
    except OSError as error:
        return f"{found}; this could not be stored in {thresholds.measurements_path()} ({error.strerror})"
    return f"{found}; device auto now goes by that"


def size_that_gains(seconds: float, gains: Sequence[float]) -> int:
    """The edges from which on the GPU saves more than this, given what it saved at each of SIZES."""
    if gains[-1] <= max(seconds, 0):
        # Past the largest size, the gain grows with the edges.
        return min(int(SIZES[-1] * seconds / gains[-1]), NEVER) if gains[-1] > 0 else NEVER
    losses = [index for index, gain in enumerate(gains) if gain <= seconds]
    if not losses:
        return SIZES[0]
    around = slice(losses[-1], losses[-1] + 2)
    return int(np.interp(seconds, gains[around], SIZES[around]))


def _wide_graph(edges: int) -> tuple[Ids, Ids, int]:
    """Four edges a node, each from one layer to the next, with shuffled ids."""
    rng, width = np.random.default_rng(0), max(edges // (4 * _LEVELS), 1)
    dst = rng.integers(width, _LEVELS * width, edges, np.int32)
    src = (dst // width - 1) * width + rng.integers(0, width, edges, np.int32)
    ids = rng.permutation(_LEVELS * width).astype(np.int32)
    return ids[src], ids[dst], len(ids)


def _seconds(graph: tuple[Ids, Ids, int], device: devices.Device) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        toposort(*graph, device)
        times.append(time.perf_counter() - started)
    return min(times)
