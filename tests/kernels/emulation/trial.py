"""Sorts one graph on an emulated GPU, in a process of its own: `python -m ... LIBRARY SEED`.

A sanitizer must be loaded before all else, and a broken kernel may crash.
"""

import sys

from burnish.kernels import CycleError, gpu
from burnish.kernels.edges import checked_edges
from tests.kernels import oracles
from tests.kernels.emulation.fake_cupy import FakeCupy
from tests.kernels.graphs import hourglass


def main(library, seed):
    sys.modules["cupy"] = FakeCupy(library, int(seed), multiprocessors=2)
    gpu.PIECE_SIZE = 16
    graph = hourglass()
    try:
        _, levels = gpu.Gpu().sort(checked_edges(*graph), may_hand_over=False).arrays
    except (CycleError, RuntimeError):
        sys.exit("emulation: nodes were lost")
    if levels.tolist() != oracles.levels(*graph):
        sys.exit("emulation: wrong levels")


if __name__ == "__main__":
    main(*sys.argv[1:])
