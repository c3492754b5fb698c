"""Integer arrays in, integer arrays out: topological orders, reachability and cycles.

A graph is `num_nodes` nodes, numbered from 0, and an edge from `src[i]` to `dst[i]` for every `i`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that a process which only asks for its thread budget loads no NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'burnish.kernels' has no attribute {name!r}")
        for module in ("errors", "edges", "sort", "depth_first"):
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                globals()[name] = names[name]
                break
        return globals()[name]
