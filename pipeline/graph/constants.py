"""The constants of one model: each stored once, and large computed ones kept out of memory."""

import mmap
import os
import tempfile
from collections.abc import Hashable
from typing import IO

import numpy as np
from blake3 import blake3

from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.tensor import Tensor
from burnish.pipeline.graph.types import ELEM_TYPES, Array
from burnish.pipeline.limits import MIB

_SAMPLE_BYTES = 256
_MEMORY_BYTES = 64 * MIB
_WORTH_SPILLING_BYTES = 4096
_SEGMENT_BYTES = 1024 * MIB


def _sample(elem_type: int, shape: tuple[int, ...], data: bytes | memoryview) -> Hashable:
    """Most weights differ in their first bytes, so only look-alikes are read whole."""
    return elem_type, shape, bytes(data[:_SAMPLE_BYTES])


class _Spill:
    """Unnamed temporary files, mapped back in, so that the system can page their bytes out."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._view = memoryview(b"")

    def keep(self, array: Array) -> memoryview:
        if self._file is None or self._file.tell() + array.nbytes > len(self._view):
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            os.truncate(self._file.fileno(), max(_SEGMENT_BYTES, array.nbytes))
            self._view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        start = self._file.tell()
        # Written through the file, not the map: a full disk is then an OSError, not a signal.
        self._file.write(np.ascontiguousarray(array).data)
        self._file.flush()
        return self._view[start : start + array.nbytes]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Constants:
    """Constants belong to no graph: the writer puts each where all its readers can see it."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        """Every constant that was ever added, unused ones included."""
        self._compared = 0
        self._computed: set[Value] = set()
        self._by_content: dict[Hashable, Value] = {}
        self._crowded: set[Hashable] = set()
        self._bytes_in_memory = 0
        self._spill = _Spill()

    def add(self, value: Value, tensor: Tensor) -> Value:
        value.constant, value.type = tensor, tensor.infer_type()
        self.values.append(value)
        return value

    def take_uncompared(self) -> list[Value]:
        """The stored constants that were added since the last call."""
        added, self._compared = self.values[self._compared :], len(self.values)
        return [value for value in added if value not in self._computed]

    def first_equal(self, value: Value) -> Value:
        """The first constant offered here that equals this one, bit for bit."""
        assert value.constant is not None
        data = value.constant.data()
        sample = _sample(value.constant.elem_type, value.constant.shape, data)
        first = self._by_content.setdefault(sample, value)
        if first is value or len(data) < _SAMPLE_BYTES:
            return first
        if sample not in self._crowded:
            assert first.constant is not None
            self._crowded.add(sample)
            self._by_content[sample, blake3(first.constant.data()).digest()] = first
        return self._by_content.setdefault((sample, blake3(data).digest()), value)

    def of(self, array: Array) -> Value:
        """The constant with these elements."""
        if array.nbytes < _SAMPLE_BYTES and (elem_type := ELEM_TYPES.get(array.dtype)):
            data = array.tobytes()
            sample = _sample(elem_type, array.shape, data)
            if (known := self._by_content.get(sample)) is None:
                tensor = Tensor(elem_type, array.shape, data, len(data))
                known = self._by_content[sample] = self._add_computed(tensor)
            return known
        is_full = self._bytes_in_memory + array.nbytes > _MEMORY_BYTES
        if is_full and array.nbytes >= _WORTH_SPILLING_BYTES and array.dtype in ELEM_TYPES:
            tensor = Tensor(ELEM_TYPES[array.dtype], array.shape, self._spill.keep(array), array.nbytes)
        else:
            tensor = Tensor.of(array)
            self._bytes_in_memory += array.nbytes
        return self.first_equal(self._add_computed(tensor))

    def _add_computed(self, tensor: Tensor) -> Value:
        value = self.add(Value(None), tensor)
        self._computed.add(value)
        return value

    def close(self) -> None:
        self._spill.close()
