"""Reads a user's .npz of inputs, and holds it against the model's interface."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.options import Options
from burnish.pipeline.verify.inputs.ports import Port, tensor_type
from burnish.pipeline.verify.inputs.sizes import pinned_sizes
from burnish.pipeline.verify.runtime import Values

_MOST_BYTES = 4 * 2**30
_UNREADABLE = (OSError, EOFError, MemoryError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


class _UnfitError(Exception):
    """Ends a sentence that begins with the file's name."""


def read_supplied(path: Path, ports: list[Port], options: Options) -> Values:
    try:
        arrays = _read(path)
        missing = [p.name for p in ports if p.name not in arrays and not p.type.HasField("optional_type")]
        if missing:
            raise _UnfitError(f"lacks the inputs {missing}; it holds {sorted(arrays)}")
        pinned = pinned_sizes(ports, options)
        feed = {p.name: _fitted(arrays[p.name], p, options, pinned) for p in ports if p.name in arrays}
    except _UnfitError as error:
        raise BadInputError(f"{path.name} {error}") from None
    # The other arrays may override initializers, which a frozen result no longer allows.
    return feed if options.freeze_initializers else arrays | feed


def _read(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if sum(member.file_size for member in members) > _MOST_BYTES:
                raise _UnfitError(f"holds more than the limit of {_MOST_BYTES // 2**30} GiB")
            return {member.filename.removesuffix(".npy"): _array(archive, member) for member in members}
    except _UNREADABLE as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise _UnfitError(f"cannot be read as an .npz file, as numpy.savez writes it: {cause}") from None


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as stream:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
    # onnxruntime misreads byte strings and the other byte order without a word.
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    return array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder("="), order="C")


def _fitted(array: NDArray[Any], port: Port, options: Options, pinned: Mapping[str, int]) -> Any:
    declared = port.type.optional_type.elem_type if port.type.HasField("optional_type") else port.type
    element_type = tensor_type(declared).elem_type
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise _UnfitError(f"cannot hold input {port.name!r}, which is not made of tensors")
    array = _typed(array, port.name, onnx.helper.tensor_dtype_to_np_dtype(element_type))
    stacked = declared.HasField("sequence_type")
    if stacked and array.ndim == 0:
        raise _UnfitError(f"has a scalar for {port.name!r}, but the model takes a sequence")
    _check_shape(array.shape[1:] if stacked else array.shape, port, options, pinned)
    return [np.asarray(item, array.dtype) for item in array] if stacked else array


def _typed(array: NDArray[Any], name: str, wanted: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype == wanted:
        return array
    # An .npz has no name for bfloat16 and the like: they come as raw bytes, or as wider floats.
    if wanted.type.__module__ == "ml_dtypes":
        if array.dtype.kind == "V" and array.itemsize == wanted.itemsize:
            return array.view(wanted)
        if array.dtype.kind == "f":
            return array.astype(wanted)
    has, takes = ("string" if dtype.kind == "O" else dtype.name for dtype in (array.dtype, wanted))
    raise _UnfitError(f"has {name!r} as {has}, but the model takes {takes}")


def _check_shape(shape: tuple[int, ...], port: Port, options: Options, pinned: Mapping[str, int]) -> None:
    has = f"has {port.name!r} with shape {list(shape)}"
    if (pinned_shape := options.input_shapes.get(port.name, shape)) != shape:
        raise _UnfitError(f"{has}, but its shape is pinned to {list(pinned_shape)}")
    if port.dims is None:
        return
    if len(port.dims) != len(shape):
        raise _UnfitError(f"{has}, of rank {len(shape)}, but the model takes rank {len(port.dims)}")
    for axis, (dim, size) in enumerate(zip(port.dims, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise _UnfitError(f"{has}, but the model takes size {dim} on axis {axis}")
        if isinstance(dim, str) and pinned.get(dim, size) != size:
            raise _UnfitError(f"{has}, but {dim!r} is pinned to {pinned[dim]}")
