"""The level sort and reachability, on whichever device suits the graph."""

from dataclasses import dataclass
from typing import SupportsIndex

from burnish.kernels import cpu, devices
from burnish.kernels.devices import Device
from burnish.kernels.edges import Array, checked_edges, checked_ids, to_host


@dataclass(frozen=True, slots=True, eq=False)
class Toposort:
    """A graph's level order. The arrays are int32, and the same on every device."""

    order: Array
    """The node ids by (level, id)."""
    levels: Array
    """For each node, the number of edges on the longest path that ends at it."""
    device: str
    """Where the sort ran: "cpu", "cuda", or "cuda+cpu" if the CPU finished it."""
    reason: str
    """Why there, in words for people."""


def toposort(src: Array, dst: Array, num_nodes: SupportsIndex, device: Device = "auto") -> Toposort:
    """Sorts a graph by level. CuPy arrays give CuPy arrays, and all else gives NumPy arrays.

    Raises CycleError for a cycle, ValueError for other bad input, and DeviceError if "cuda" fails.
    """
    edges = checked_edges(src, dst, num_nodes)
    (order, levels), used, reason = devices.run(
        device,
        edges,
        on_cpu=lambda: cpu.sort(edges.on_host()),
        on_gpu=lambda gpu, may_hand_over: gpu.sort(edges, may_hand_over),
    )
    return Toposort(order, levels, used, reason)


def reachable(
    src: Array, dst: Array, num_nodes: SupportsIndex, targets: Array, device: Device = "auto"
) -> Array:
    """A boolean mask of the targets and of every node with a path to one. Cycles are allowed."""
    edges = checked_edges(src, dst, num_nodes).reversed()
    # Targets are few, and may lie on another device than the edges.
    starts = to_host(checked_ids("targets", targets, edges.num_nodes))
    return devices.run(
        device,
        edges,
        on_cpu=lambda: (cpu.search(edges.on_host(), starts),),
        on_gpu=lambda gpu, may_hand_over: gpu.search(edges, starts, may_hand_over),
    ).arrays[0]
