"""What burnish uses of CuPy, over the emulated kernels. It refuses whatever CuPy would refuse."""

import ctypes
import random
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.kernels.emulation.library import launch

BLOCK_SIZE = 64
GARBAGE = 0x7B


class Device:
    id = 0

    def __init__(self, multiprocessors=3):
        self.attributes = {"MultiProcessorCount": multiprocessors}
        self.mem_info = (2**30, 2**30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Stream:
    """Copies happen as late as they may: when something waits for them."""

    def __init__(self, non_blocking=False):
        self._copies, self._done, self._seen_by_host = [], 0, 0

    def _enqueue(self, target, buffer):
        in_flight = (earlier for _, earlier in self._copies[self._seen_by_host :])
        assert not any(np.shares_memory(buffer, earlier) for earlier in in_flight)
        self._copies.append((target, buffer))

    def _run(self, count, by_host):
        for target, buffer in self._copies[self._done : count]:
            target[...] = buffer
        self._done = max(self._done, count)
        self._seen_by_host = max(self._seen_by_host, count * by_host)

    def record(self):
        return Event(partial(self._run, len(self._copies)))

    def wait_event(self, event):
        event._reach(by_host=False)

    def synchronize(self):
        self.record().synchronize()


class Event:
    def __init__(self, reach):
        self._reach = reach

    def synchronize(self):
        self._reach(by_host=True)


class DeviceArray:
    device = Device()

    def __init__(self, values):
        self.values = values
        self.dtype, self.ndim, self.size = values.dtype, values.ndim, values.size
        self.flags = values.flags

    def __array__(self, *_, **__):
        raise TypeError("a device array does not convert to NumPy by itself")

    def __len__(self):
        return len(self.values)

    def __getitem__(self, span):
        assert isinstance(span, slice)
        return DeviceArray(self.values[span])

    def __eq__(self, number):
        return DeviceArray(self.values == int(number))

    def __ge__(self, number):
        return DeviceArray(self.values >= int(number))

    def get(self):
        return self.values.copy()

    def set(self, arr, stream=None):
        assert (type(arr), arr.dtype, arr.shape) == (np.ndarray, self.dtype, self.values.shape)
        if stream:
            stream._enqueue(self.values, arr)
        else:
            self.values[...] = arr

    def astype(self, dtype, order="K", copy=True):
        return DeviceArray(self.values.astype(dtype, order=order, copy=copy))

    def view(self, dtype):
        return DeviceArray(self.values.view(dtype))

    def cumsum(self, dtype=None):
        return DeviceArray(self.values.cumsum(dtype=dtype))

    def argsort(self):
        return DeviceArray(self.values.argsort(kind="stable"))

    def min(self):
        return self.values.min()

    def max(self):
        return self.values.max()


class FakeCupy:
    """Stands in `sys.modules` for the package. Tests change its attributes to cause faults."""

    __version__ = "14.2.0"
    ndarray = DeviceArray

    def __init__(self, library, seed=0, multiprocessors=3):
        self._library = ctypes.CDLL(str(library))
        self._device = Device(multiprocessors)
        self._seeds = random.Random(seed)
        self.cuda = SimpleNamespace(
            Device=lambda: self._device,
            Stream=Stream,
            get_current_stream=Stream,
            alloc_pinned_memory=bytearray,
            driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=lambda _func, _size, _shared: 1),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 1, getDeviceProperties=lambda _id: {"name": b"Emulated GPU"}
            ),
        )

    def RawModule(self, *, code, enable_cooperative_groups):  # noqa: N802
        assert code
        assert enable_cooperative_groups
        return SimpleNamespace(get_function=lambda name: Kernel(self, self._library[f"launch_{name}"]))

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0)

    def asarray(self, values):
        return DeviceArray(np.array(values))

    def empty(self, shape, dtype):
        values = np.empty(shape, dtype)
        values.view(np.uint8).fill(GARBAGE)
        return DeviceArray(values)

    def zeros(self, shape, dtype):
        return DeviceArray(np.zeros(shape, dtype))


class Kernel:
    max_threads_per_block = BLOCK_SIZE
    kernel = SimpleNamespace(ptr=0)

    def __init__(self, cupy, launcher):
        self._cupy, self._launcher = cupy, launcher

    def __call__(self, grid, block, args):
        (blocks,), (block_size,) = grid, block
        assert blocks <= self._cupy.cuda.Device().attributes["MultiProcessorCount"]
        seed = self._cupy._seeds.getrandbits(32)
        launch(self._launcher, blocks, block_size, seed, [_as_parameter(value) for value in args])


def _as_parameter(value):
    if isinstance(value, DeviceArray):
        # CuPy passes the bare pointer, and a kernel knows nothing of strides or types.
        assert value.values.flags.c_contiguous
        assert value.dtype == np.int32
        return np.uintp(value.values.ctypes.data)
    assert not isinstance(value, np.ndarray)
    return value
