"""Chooses between CPU and GPU, and falls back to the CPU when the GPU fails."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, NamedTuple, get_args

from burnish.kernels.edges import Array, Edges
from burnish.kernels.errors import CycleError, DeviceError, FallbackWarning
from burnish.kernels.gpu import Gpu, Outcome, beside
from burnish.kernels.self_check import agrees_with_cpu

Device = Literal["auto", "cpu", "cuda"]

GPU_MIN_EDGES = 100_000
"""Below this, the CPU is done before the launches and transfers would be."""
GPU_MIN_EDGES_WHEN_THIN = 1_000_000
"""Graphs with at most two edges a node tend to be long and narrow, and the attempt must cost little."""
GPU_MIN_EDGES_WHEN_COLD = 40_000_000
"""Importing CuPy, making a context and loading the kernels takes a second or two."""


class Placed(NamedTuple):
    arrays: tuple[Array, ...]
    device: str
    reason: str


class _NoGpuError(DeviceError):
    """The usual state of a CPU host, so not worth a warning."""


@dataclass
class _Cuda:
    """What this process has learnt about its GPUs."""

    checked: dict[int, Gpu] = field(default_factory=dict)
    unusable: str | None = None
    faulted: bool = False


_cuda = _Cuda()


def check_gpu() -> str:
    """Starts and checks the current GPU and returns its name, or raises DeviceError with the cause.

    CUDA is warm from then on, so that `auto` gives it graphs that would not pay for starting it.
    """
    with _started_gpu(None) as gpu:
        return gpu.name


def cuda_faulted() -> bool:
    """Whether CUDA failed in the middle of work. Only a new process can use the GPU again."""
    return _cuda.faulted


def run(
    device: Device,
    edges: Edges,
    on_cpu: Callable[[], tuple[Array, ...]],
    on_gpu: Callable[[Gpu, bool], Outcome],
) -> Placed:
    """Runs one of the two, and tells `on_gpu` whether it may hand over to the CPU."""
    use_gpu, reason = _choose(device, edges)
    if use_gpu:
        try:
            with _started_gpu(edges) as gpu:
                gpu.require_memory_for(edges)
                arrays, handed_over_at = on_gpu(gpu, device == "auto")
        except DeviceError as error:
            if device == "cuda":
                raise
            reason = str(error)
            if not isinstance(error, _NoGpuError):
                warnings.warn(f"Using the CPU: {reason}", FallbackWarning, stacklevel=3)
        else:
            if handed_over_at is None:
                return Placed(arrays, "cuda", reason)
            narrow = f"the graph proved narrow, so the CPU took over at level {handed_over_at:,}"
            return Placed(arrays, "cuda+cpu", f"{reason}; {narrow}")
    if not edges.on_gpu:
        return Placed(on_cpu(), "cpu", reason)
    with _as_device_errors(), edges.src.device:
        return Placed(tuple(beside(edges, array) for array in on_cpu()), "cpu", reason)


def _choose(device: Device, edges: Edges) -> tuple[bool, str]:
    """Whether to try the GPU, and why. It looks at nothing that would take time to find out."""
    if device not in get_args(Device):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    if device != "auto":
        return device == "cuda", f"{device} was asked for"
    if edges.count < GPU_MIN_EDGES and not edges.on_gpu:
        return False, f"{edges.count:,} edges are too few to gain from a GPU"
    if _cuda.unusable:
        return False, _cuda.unusable
    if edges.on_gpu:
        return True, "the edges are on the GPU"
    if not _cuda.checked and edges.count < GPU_MIN_EDGES_WHEN_COLD:
        return False, f"{edges.count:,} edges are too few to pay for starting CUDA"
    if edges.count <= 2 * edges.num_nodes and edges.count < GPU_MIN_EDGES_WHEN_THIN:
        return False, f"{edges.count:,} edges, at most two a node, are too few to gain from a GPU"
    return True, f"{edges.count:,} edges are enough to gain from the GPU"


@contextmanager
def _started_gpu(edges: Edges | None) -> Iterator[Gpu]:
    """The GPU that holds the edges, or else the current one. Its failures become DeviceErrors."""
    if _cuda.unusable:
        raise DeviceError(_cuda.unusable)
    cupy = _cupy_with_gpu()
    with _as_device_errors(), edges.src.device if edges and edges.on_gpu else cupy.cuda.Device() as current:
        if current.id not in _cuda.checked:
            gpu = Gpu()
            if not agrees_with_cpu(gpu):
                _cuda.unusable = "the GPU's results differ from the CPU's on a test graph"
                raise DeviceError(_cuda.unusable)
            _cuda.checked[current.id] = gpu
        yield _cuda.checked[current.id]


def _cupy_with_gpu() -> Any:
    try:
        cupy = import_module("cupy")
        if cupy.cuda.runtime.getDeviceCount() > 0:
            return cupy
        _cuda.unusable = "no GPU was found"
    except ImportError as error:
        _cuda.unusable = (
            "CuPy is not installed (it comes with burnish's extras cuda12 and cuda13)"
            if error.name == "cupy"
            else f"CuPy cannot be imported ({_one_line(error)})"
        )
    except RuntimeError as error:
        _cuda.unusable = f"no GPU was found ({_one_line(error)})"
    raise _NoGpuError(_cuda.unusable)


@contextmanager
def _as_device_errors() -> Iterator[None]:
    try:
        yield
    except (CycleError, DeviceError):
        raise
    except Exception as error:  # CuPy's errors have no common base.
        # Memory may be free again next time. Outside its pool, CuPy reports the lack as a CUDA error.
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise DeviceError(f"not enough GPU memory ({_one_line(error)})") from error
        # A GPU that fails before its self-check is through would fail again in a new process.
        _cuda.faulted = bool(_cuda.checked)
        _cuda.unusable = f"CUDA failed ({_one_line(error)})"
        raise DeviceError(_cuda.unusable) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
