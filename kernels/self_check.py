"""Holds a GPU against the CPU before it is trusted with a caller's graph."""

import numpy as np

from burnish.kernels import cpu
from burnish.kernels.edges import Edges, checked_edges
from burnish.kernels.gpu import Gpu

WIDTH = 5000
"""Several blocks' worth of nodes, and more pieces of a hub than one block takes on."""


def agrees_with_cpu(gpu: Gpu) -> bool:
    edges = _sample()
    starts = edges.src[:1]
    expected = (*cpu.sort(edges), cpu.search(edges, starts))
    found = (
        gpu.sort(edges, may_hand_over=False).arrays + gpu.search(edges, starts, may_hand_over=False).arrays
    )
    return all(map(np.array_equal, found, expected))


def _sample() -> Edges:
    """Takes every path through the kernel: a hub, two wide levels, and a narrow tail."""
    first = np.arange(1, WIDTH + 1)
    second = first + WIDTH
    tail = np.arange(2 * WIDTH, 2 * WIDTH + 4)
    src = np.concatenate([np.zeros_like(first), first, first, tail])
    dst = np.concatenate([first, second, second[::-1], tail + 1])
    return checked_edges(src, dst, tail[-1] + 2)
