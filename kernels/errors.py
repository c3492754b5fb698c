"""What the kernels raise and warn of."""

from typing import Any

_NODES_SHOWN = 12


class CycleError(ValueError):
    """The graph has no topological order.

    `cycle` lists the nodes of one cycle: each has an edge to the next, and the last to the first.
    """

    def __init__(self, cycle: list[Any]) -> None:
        super().__init__(cycle)
        self.cycle = cycle

    def __str__(self) -> str:
        steps = [repr(node) for node in self.cycle[:_NODES_SHOWN]]
        if len(self.cycle) > _NODES_SHOWN:
            steps.append(f"({len(self.cycle) - _NODES_SHOWN:,} more)")
        return "the graph has a cycle: " + " -> ".join([*steps, steps[0]])


class DeviceError(RuntimeError):
    """The GPU was asked for, and it is missing or it failed."""


class FallbackWarning(RuntimeWarning):
    """`device="auto"` chose the GPU, which failed, so the work was done on the CPU."""
