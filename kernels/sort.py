"""The level sort and reachability, on whichever device suits the graph."""

from dataclasses import dataclass
from typing import Literal, SupportsIndex

from burnish.kernels import cpu
from burnish.kernels.cycles import cycle_among
from burnish.kernels.edges import Array, checked_edges, checked_ids
from burnish.kernels.errors import DeviceError

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True, slots=True, eq=False)
class Toposort:
    order: Array
    levels: Array
    device: str
    reason: str


def toposort(src: Array, dst: Array, num_nodes: SupportsIndex, device: Device = "auto") -> Toposort:
    edges = checked_edges(src, dst, num_nodes)
    if device == "cuda":
        raise DeviceError("no GPU")
    levels = cpu.sort_levels(edges)
    stuck = levels == cpu.UNREACHED
    if stuck.any():
        raise cycle_among(edges, stuck)
    return Toposort(cpu.order_by_level(levels), levels, "cpu", "the graph is small")


def reachable(
    src: Array, dst: Array, num_nodes: SupportsIndex, targets: Array, device: Device = "auto"
) -> Array:
    edges = checked_edges(src, dst, num_nodes)
    if device == "cuda":
        raise DeviceError("no GPU")
    targets = checked_ids("targets", targets, edges.num_nodes)
    return cpu.search_levels(edges.reversed(), targets) != cpu.UNREACHED
