"""Integer arrays in, integer arrays out: topological orders, reachability and cycles.

A graph is `num_nodes` nodes, numbered from 0, and an edge from `src[i]` to `dst[i]` for every `i`.
"""

from burnish.kernels.depth_first import depth_first_order, order_from_targets, order_from_targets_by
from burnish.kernels.edges import MAX_EDGES, MAX_NODES
from burnish.kernels.errors import CycleError, DeviceError, FallbackWarning
from burnish.kernels.sort import Toposort, reachable, toposort

__all__ = [
    "MAX_EDGES",
    "MAX_NODES",
    "CycleError",
    "DeviceError",
    "FallbackWarning",
    "Toposort",
    "depth_first_order",
    "order_from_targets",
    "order_from_targets_by",
    "reachable",
    "toposort",
]
