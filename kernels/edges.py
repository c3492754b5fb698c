"""Checks a caller's arrays and brings them into the one form that the kernels read."""

import operator
import sys
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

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
    if is_on_gpu(ids):
        with ids.device:
            _check(name, ids, num_nodes)
        return ids
    ids = np.asarray(ids)
    _check(name, ids, num_nodes)
    return _as_kernel_input(ids)


def _check(name: str, ids: Array, num_nodes: int) -> None:
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not {ids.ndim}")
    if ids.size == 0:
        return  # Whatever its type: NumPy takes an empty list for floats.
    if ids.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {ids.dtype}")
    if ids.size > MAX_EDGES:
        raise ValueError(f"{name} has {ids.size:,} entries; the limit is {MAX_EDGES:,}")
    # Read as unsigned, a negative id of 32 bits or more is past any limit, so one pass will do.
    if ids.dtype.itemsize >= 4 and int(ids.view(ids.dtype.str.replace("i", "u")).max()) < num_nodes:
        return
    for extreme in (int(ids.min()), int(ids.max())):
        if not 0 <= extreme < num_nodes:
            raise ValueError(f"{name} holds the id {extreme}, out of range for {num_nodes:,} nodes")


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
    return _as_kernel_input(ids.get()) if is_on_gpu(ids) else ids
