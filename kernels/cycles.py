"""Finds one real cycle among the nodes that a sort could not place."""

import numpy as np
import numpy.typing as npt

from burnish.kernels.edges import Edges, Ids
from burnish.kernels.errors import CycleError
from burnish.kernels.jit import Loop


def cycle_among(edges: Edges, stuck: npt.NDArray[np.bool_]) -> CycleError:
    """Every stuck node waits for another, so walking backwards through them must come round."""
    blocking = stuck[edges.src]
    blocker = np.full(edges.num_nodes, edges.num_nodes, np.int32)
    np.minimum.at(blocker, edges.dst[blocking], edges.src[blocking])
    if (blocker[stuck] == edges.num_nodes).any():
        # Only a faulty device gets here, and the walk would leave its arrays.
        raise RuntimeError("the sort left out a node that waits for nothing")
    path = np.empty(np.count_nonzero(stuck), np.int32)
    start, end = _WALK_UNTIL_REPEAT.run(len(path) // 3, blocker, int(stuck.argmax()), path)
    return cycle_from_backward_path(path[start:end])


def cycle_from_backward_path(path: Ids) -> CycleError:
    """The cycle is told from its smallest id, wherever the search came upon it."""
    forward = path[::-1]
    return CycleError(np.roll(forward, -int(forward.argmin())).tolist())


def _walk_until_repeat(blocker: Ids, node: int, path: Ids) -> tuple[int, int]:
    """Returns the span of `path` that repeats. A visited node's entry is `~` its place in the path."""
    length = 0
    while blocker[node] >= 0:
        path[length] = node
        following = blocker[node]
        blocker[node] = ~length
        node = following
        length += 1
    return ~blocker[node], length


_WALK_UNTIL_REPEAT = Loop(_walk_until_repeat)
