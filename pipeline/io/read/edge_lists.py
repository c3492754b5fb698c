"""Reading an edge list from an `.npz` file, whose claims are checked before memory is spent on them."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from burnish import kernels
from burnish.pipeline.errors import BadInputError
from burnish.pipeline.graph.types import Array
from burnish.pipeline.io.read.stored import require_file
from burnish.pipeline.limits import MAX_UNNAMED_NODES, MAX_UNPACKING_RATIO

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
            arrays = {
                name: _read_array(archive, name, path.stat().st_size)
                for name in ("num_nodes", "src", "dst")
                if name in names
            }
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
    src, dst = arrays["src"], arrays["dst"]
    if "num_nodes" not in arrays:
        num_nodes = max((int(ids.max()) + 1 for ids in (src, dst) if ids.size), default=0)
    elif arrays["num_nodes"].size == 1:
        num_nodes = arrays["num_nodes"].item()
    else:
        raise BadInputError("num_nodes must be one integer")
    limit = min(kernels.MAX_NODES, 2 * src.size + MAX_UNNAMED_NODES)
    if num_nodes > limit:
        raise BadInputError(f"it claims {num_nodes:,} nodes; with {src.size:,} edges the limit is {limit:,}")
    return src, dst, num_nodes


def _read_array(archive: zipfile.ZipFile, name: str, file_bytes: int) -> Array:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
    size = math.prod(shape)
    if size and dtype.kind not in "iu":
        raise BadInputError(f"{name} must hold integers, not {dtype}")
    if size > kernels.MAX_EDGES:
        raise BadInputError(f"{name} claims {size:,} entries; the limit is {kernels.MAX_EDGES:,}")
    if size * dtype.itemsize > min(
        archive.getinfo(f"{name}.npy").file_size, file_bytes * MAX_UNPACKING_RATIO
    ):
        raise BadInputError(
            f"the file is truncated or corrupt: it cannot hold the {size:,} entries of {name}"
        )
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member)
