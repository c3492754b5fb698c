"""Reading an edge list from an `.npz` file, whose claims are checked before memory is spent on them."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from burnish import kernels
from burnish.pipeline.errors import BadInputError
from burnish.pipeline.graph.types import Array
from burnish.pipeline.io.read.stored import require_file
from burnish.pipeline.limits import MIB

MEMORY_FOR_ANY_FILE = 2048 * MIB
MEMORY_PER_FILE_BYTE = 64
"""A sort may need the larger of these two. Real edge lists, compressed or not, stay far below the second."""

_BYTES_PER_EDGE, _BYTES_PER_NODE = 12, 28
_IDS_PER_READ = 2**18
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def is_edge_list(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_edge_list(path: Path) -> tuple[Array, Array, int]:
    """`src`, `dst` and the number of nodes."""
    require_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if not {"src", "dst"} <= set(names):
                raise BadInputError(f"an edge list needs the arrays src and dst, and this holds {names[:8]}")
            claimed = _read_node_count(archive) if "num_nodes" in names else None
            src, dst = (_read_ids(archive, name, path.stat().st_size) for name in ("src", "dst"))
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        NotImplementedError,
        RuntimeError,
        ValueError,
    ) as error:
        raise BadInputError(f"the file is truncated, corrupt or no NumPy .npz archive: {error}") from error
    named = max((int(ids.max()) + 1 for ids in (src, dst) if ids.size), default=0)
    num_nodes = named if claimed is None else claimed
    if num_nodes > kernels.MAX_NODES:
        raise BadInputError(f"it claims {num_nodes:,} nodes; the limit is {kernels.MAX_NODES:,}")
    _check_memory(src.size, num_nodes, path.stat().st_size)
    return src, dst, num_nodes


def _check_memory(edges: int, nodes: int, file_bytes: int) -> None:
    needed = _BYTES_PER_EDGE * edges + _BYTES_PER_NODE * nodes
    limit = max(MEMORY_FOR_ANY_FILE, MEMORY_PER_FILE_BYTE * file_bytes)
    if needed > limit:
        claim = f"{edges:,} edges" + (f" and {nodes:,} nodes" if nodes else "")
        raise BadInputError(
            f"its {claim} would take {needed // MIB:,} MiB to sort, "
            f"and the limit for a file of {file_bytes:,} bytes is {limit // MIB:,} MiB"
        )


def _read_header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype[np.integer]]:
    shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
    if math.prod(shape) and dtype.kind not in "iu":
        raise BadInputError(f"{name} must hold integers, not {dtype}")
    return shape, dtype


def _read_node_count(archive: zipfile.ZipFile) -> int:
    with archive.open("num_nodes.npy") as member:
        shape, dtype = _read_header(member, "num_nodes")
        if math.prod(shape) != 1:
            raise BadInputError("num_nodes must be one integer")
        return int(np.frombuffer(member.read(dtype.itemsize), dtype, 1)[0])


def _read_ids(archive: zipfile.ZipFile, name: str, file_bytes: int) -> Array:
    """Narrows the ids to 32 bits as it reads, so that a wider array is never in memory whole."""
    with archive.open(f"{name}.npy") as member:
        shape, dtype = _read_header(member, name)
        if len(shape) != 1:
            raise BadInputError(f"{name} must have one dimension, not {len(shape)}")
        [size] = shape
        if size > kernels.MAX_EDGES:
            raise BadInputError(f"{name} claims {size:,} entries; the limit is {kernels.MAX_EDGES:,}")
        if size * dtype.itemsize > archive.getinfo(f"{name}.npy").file_size:
            raise BadInputError(
                f"the file is truncated or corrupt: it cannot hold the {size:,} entries of {name}"
            )
        _check_memory(size, 0, file_bytes)
        ids = np.empty(size, np.int32)
        for start in range(0, size, _IDS_PER_READ):
            count = min(size - start, _IDS_PER_READ)
            part = np.frombuffer(member.read(count * dtype.itemsize), dtype, count)
            for extreme in (int(part.min()), int(part.max())):
                if not 0 <= extreme < kernels.MAX_NODES:
                    raise BadInputError(
                        f"{name} holds the id {extreme}; ids go from 0 to {kernels.MAX_NODES - 1:,}"
                    )
            ids[start : start + count] = part
        return ids
