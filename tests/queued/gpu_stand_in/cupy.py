"""Claims as many GPUs as CUDA_VISIBLE_DEVICES names. Using one is an error, or with GPU_CRASHES a crash."""

import os
import signal
from types import SimpleNamespace

__version__ = "14.2.0"


def _device_count():
    return len([entry for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if entry])


def _device():
    if os.environ.get("GPU_CRASHES"):
        os.kill(os.getpid(), signal.SIGSEGV)
    raise RuntimeError("cudaErrorDevicesUnavailable")


cuda = SimpleNamespace(
    Device=_device,
    runtime=SimpleNamespace(
        getDeviceCount=_device_count, getDeviceProperties=lambda _: {"name": b"Stand-in"}
    ),
)


class ndarray:  # noqa: N801
    pass
