"""Checks a caller's arrays and brings them into the one form that the kernels read."""

import operator
import sys
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from burnish.kernels.errors import DeviceError
from burnish.kernels.faults import as_device_errors

MAX_NODES = 1_000_000_000
MAX_EDGES = 2_000_000_000
"""Both leave room in 32 bits for the strides that the kernels add to an index."""

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""
Ids: TypeAlias = npt.NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Edges:
    """Ids in range: either both on one GPU, or both on the host as contiguous int32."""

    src: Array
    dst: Array
    num_nodes: int

    @property
    def count(self) -> int:
        return len(self.src)

    @property
    def on_gpu(self) -> bool:
        return is_on_gpu(self.src)

    def reversed(self) -> "Edges":
        return Edges(self.dst, self.src, self.num_nodes)

    def on_host(self) -> "Edges":
        return Edges(to_host(self.src), to_host(self.dst), self.num_nodes)


def checked_edges(src: Array, dst: Array, num_nodes: SupportsIndex) -> Edges:
    num_nodes = operator.index(num_nodes)
    if not 0 <= num_nodes <= MAX_NODES:
        raise ValueError(f"num_nodes must be from 0 to {MAX_NODES:,}, not {num_nodes:,}")
    if is_on_gpu(src) != is_on_gpu(dst) or (is_on_gpu(src) and src.device != dst.device):
        raise ValueError("src and dst must be on the same device")
    edges = Edges(checked_ids("src", src, num_nodes), checked_ids("dst", dst, num_nodes), num_nodes)
    if len(edges.src) != len(edges.dst):
        raise ValueError(f"src has {len(edges.src):,} entries but dst has {len(edges.dst):,}")
    return edges


def checked_ids(name: str, ids: Array, num_nodes: int) -> Array:
    ids = ids if is_on_gpu(ids) else np.asarray(ids)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not {ids.ndim}")
    # An empty array may have any type, since NumPy takes an empty list for floats.
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {ids.dtype}")
    if ids.size > MAX_EDGES:
        raise ValueError(f"{name} has {ids.size:,} entries; the limit is {MAX_EDGES:,}")
    if (stray := _out_of_range(ids, num_nodes) if ids.size else None) is not None:
        raise ValueError(f"{name} holds the id {stray}, out of range for {num_nodes:,} nodes")
    return ids if is_on_gpu(ids) else _as_kernel_input(ids)


def _out_of_range(ids: Array, num_nodes: int) -> int | None:
    if not is_on_gpu(ids):
        return _extreme_out_of_range(ids, num_nodes)
    try:
        with as_device_errors(), ids.device:
            return _extreme_out_of_range(ids, num_nodes)
    except DeviceError:
        return _extreme_out_of_range(_fetched(ids), num_nodes)


def _extreme_out_of_range(ids: Array, num_nodes: int) -> int | None:
    # Read as unsigned, a negative id of 32 bits or more is past any limit, so one pass will do.
    if ids.dtype.itemsize >= 4 and int(ids.view(ids.dtype.str.replace("i", "u")).max()) < num_nodes:
        return None
    return next((each for each in (int(ids.min()), int(ids.max())) if not 0 <= each < num_nodes), None)


def _fetched(ids: Array) -> Array:
    with as_device_errors():
        return ids.get()


def _as_kernel_input(ids: Array) -> Array:
    """Read-only, which guards the caller's data and leaves Numba one signature to compile."""
    view = np.require(ids, np.int32, ["C_CONTIGUOUS", "ALIGNED"]).view()
    view.flags.writeable = False
    return view


def is_on_gpu(array: Array) -> bool:
    # Whoever holds a CuPy array has imported CuPy.
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def to_host(ids: Array) -> Array:
    return _as_kernel_input(_fetched(ids)) if is_on_gpu(ids) else ids
