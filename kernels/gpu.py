"""The level sort and reachability on one NVIDIA GPU: the host's side of traverse.cu."""

from collections.abc import Iterable
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np

from burnish.kernels import cpu
from burnish.kernels.adjacency import Adjacency, is_worth_compiling
from burnish.kernels.edges import Array, Edges, Ids, is_on_gpu
from burnish.kernels.transfers import upload_in_parts

KERNEL_NAMES = ("count_ids", "fill_rows", "seed", "traverse")
PIECE_SIZE = 256
"""A node with more edges is a hub, whose edges are shared out in pieces of this size."""
_SCRATCH_WORDS = 32

_MIN_LEVELS_PER_LAUNCH = 64
_MAX_LEVELS_PER_LAUNCH = 100_000
"""Keeps a launch well under a second, for Ctrl-C and for a display's watchdog."""
_WORK_PER_LEVEL = 250
"""The nodes and edges that the CPU gets through while the GPU takes one step from level to level."""
_TRIALS = 10
"""The GPU shows its pace on a graph in trials, each worth this fraction of the CPU's whole time."""


class Outcome(NamedTuple):
    arrays: tuple[Array, ...]
    handed_over_at: int | None = None
    """The level from which the CPU finished the work."""


class _Levels(NamedTuple):
    levels: Array
    """Negative where unreached."""
    all_reached_on_gpu: bool
    handed_over_at: int | None


def source() -> str:
    return resources.files("burnish.kernels").joinpath("traverse.cu").read_text("ascii")


class Gpu:
    """The compiled kernels of the current device, which must be current again when they are used."""

    def __init__(self) -> None:
        self._cupy: Any = import_module("cupy")
        self._device = self._cupy.cuda.Device()
        module = self._cupy.RawModule(code=source(), enable_cooperative_groups=True)
        self._kernels = {name: module.get_function(name) for name in KERNEL_NAMES}
        self._block_size = min(kernel.max_threads_per_block for kernel in self._kernels.values())
        blocks_per_sm = self._cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        sms = self._device.attributes["MultiProcessorCount"]
        self._resident_blocks = {
            name: sms * blocks_per_sm(kernel.kernel.ptr, self._block_size, 0)
            for name, kernel in self._kernels.items()
        }

    @property
    def name(self) -> str:
        return str(self._cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"].decode())

    def require_memory_for(self, edges: Edges) -> None:
        """Refuses at once what would run out of memory after the upload."""
        # Per node, the final argsort needs the most; per edge, the rows and any copy of src and dst.
        copies = sum(not _is_usable_as_it_is(ids) for ids in (edges.src, edges.dst))
        needed = 32 * edges.num_nodes + 4 * (1 + copies) * edges.count
        free = self._device.mem_info[0] + self._cupy.get_default_memory_pool().free_bytes()
        if needed > free:
            raise MemoryError(f"the graph needs {needed >> 20:,} MiB, and {free >> 20:,} MiB are free")

    def sort(self, edges: Edges, may_hand_over: bool) -> Outcome:
        """`order` and `levels`, on the side that the edges came from."""
        found = self._traverse(edges, None, may_hand_over)
        if found.all_reached_on_gpu:
            # CuPy's argsort is always stable, but it is not meant for empty arrays.
            order = found.levels.argsort().astype(np.int32) if edges.num_nodes else found.levels
            arrays = order, found.levels
        else:
            arrays = cpu.ordered(edges, _download(found.levels))
        return Outcome(tuple(beside(edges, array) for array in arrays), found.handed_over_at)

    def search(self, edges: Edges, starts: Array, may_hand_over: bool) -> Outcome:
        """The mask of nodes that can be reached from `starts`, on the side that the edges came from."""
        found = self._traverse(edges, starts, may_hand_over)
        return Outcome((beside(edges, found.levels >= 0),), found.handed_over_at)

    def _traverse(self, edges: Edges, starts: Array | None, may_hand_over: bool) -> _Levels:
        num_nodes = edges.num_nodes
        offsets, successors, waiting = self._prepare(edges, starts)
        levels, queue = self._empty(num_nodes), self._empty(num_nodes)
        # A hub has more than one whole piece, so rounding up at most doubles their number.
        pieces = self._empty(2 * (2 * edges.count // PIECE_SIZE + 1))
        length = self._zeros(1)
        self._launch("seed", num_nodes, waiting, levels, queue, length, num_nodes)
        head, tail, level = 0, int(length.get()[0]), 0
        stretch, fair_share = _trial(edges) if may_hand_over else (_MAX_LEVELS_PER_LAUNCH, 0)
        while head < tail:
            scratch, expanded = self._zeros(_SCRATCH_WORDS), head
            arrays = offsets, successors, waiting, levels, queue, pieces, scratch
            work = max(num_nodes, edges.count)
            self._launch("traverse", work, *arrays, PIECE_SIZE, head, tail, level, level + stretch)
            head, tail, _, level = scratch.get()[:4].tolist()
            if head < tail and head - expanded < fair_share:
                graph = Adjacency(offsets.get(), successors.get())
                state = _waiting_with_levels(waiting.get(), levels.get())
                finished = cpu.traverse(
                    graph, state, queue[head:tail].get(), level, is_worth_compiling(edges)
                )
                return _Levels(finished, False, level)
        return _Levels(levels, tail == num_nodes, None)

    def _prepare(self, edges: Edges, starts: Array | None) -> tuple[Array, Array, Array]:
        """The rows, and what each node waits for: all of its edges in a sort, any one in a search."""
        out_degrees, waiting = self._zeros(edges.num_nodes + 1), self._zeros(edges.num_nodes)
        src, parts = self._arriving(edges.src)
        for part in parts:
            self._count(src[part], out_degrees)
        offsets, successors = out_degrees.cumsum(dtype=np.int32), self._empty(edges.count)
        dst, parts = self._arriving(edges.dst)
        for part in parts:
            size = part.stop - part.start
            self._launch("fill_rows", size, src[part], dst[part], offsets, successors, size)
            if starts is None:
                self._count(dst[part], waiting)
        if starts is None:
            return offsets, successors, waiting
        self._count(_upload(starts), waiting)
        return offsets, successors, (waiting == 0).astype(np.int32)

    def _arriving(self, ids: Array) -> tuple[Array, Iterable[slice]]:
        """The ids as contiguous int32 on the GPU, and their parts in the order in which they get there."""
        if is_on_gpu(ids):
            return ids.astype(np.int32, order="C", copy=False), [slice(0, len(ids))]
        uploaded = self._empty(len(ids))
        return uploaded, upload_in_parts(self._cupy, ids, uploaded)

    def _count(self, ids: Array, counts: Array) -> None:
        self._launch("count_ids", len(ids), ids, counts, len(ids))

    def _launch(self, name: str, work: int, *arguments: Array | int) -> None:
        blocks = min(self._resident_blocks[name], work // self._block_size + 1)
        # CuPy would pass a Python integer as 64 bits, whatever the kernel declares.
        typed = tuple(np.uint32(value) if isinstance(value, int) else value for value in arguments)
        self._kernels[name]((blocks,), (self._block_size,), typed)

    def _empty(self, size: int) -> Array:
        return self._cupy.empty(size, np.int32)

    def _zeros(self, size: int) -> Array:
        return self._cupy.zeros(size, np.int32)


def _trial(edges: Edges) -> tuple[int, int]:
    """The levels in one trial, and the nodes that the CPU would place in the same time."""
    cpu_time = max((edges.num_nodes + edges.count) // _WORK_PER_LEVEL, 1)
    stretch = min(max(cpu_time // _TRIALS, _MIN_LEVELS_PER_LAUNCH), _MAX_LEVELS_PER_LAUNCH)
    return stretch, edges.num_nodes * stretch // cpu_time


def _waiting_with_levels(waiting: Ids, levels: Ids) -> Ids:
    """The CPU keeps both in one array. Here that would race with a search's late arrivals."""
    np.copyto(waiting, ~levels, where=levels >= 0)
    return waiting


def beside(edges: Edges, array: Array) -> Array:
    """The array on the same side as the edges: the host, or the current GPU."""
    return _upload(array) if edges.on_gpu else _download(array)


def _is_usable_as_it_is(ids: Array) -> bool:
    return is_on_gpu(ids) and ids.dtype == np.int32 and ids.flags.c_contiguous


def _upload(array: Array) -> Array:
    if is_on_gpu(array):
        return array
    # cupy.asarray would first copy it all into pinned memory, and then keep that memory.
    uploaded = import_module("cupy").empty(len(array), array.dtype)
    if len(array):
        uploaded.set(array)
    return uploaded


def _download(array: Array) -> Array:
    return array.get() if is_on_gpu(array) else array
