"""A GPU that runs the real kernels under emulation. Its launches fail while FAULTS/cuda-fault exists."""

import os
import sys
from pathlib import Path

from tests.kernels.emulation import fake_cupy

_launch = fake_cupy.launch


def _launch_or_fail(*arguments):
    if Path(os.environ["FAULTS"], "cuda-fault").exists():
        raise RuntimeError("cudaErrorIllegalAddress")
    _launch(*arguments)


fake_cupy.launch = _launch_or_fail
sys.modules["cupy"] = fake_cupy.FakeCupy(os.environ["EMULATED_KERNELS"])
