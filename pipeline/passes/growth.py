"""How much passes may add to a model's size."""

from collections.abc import Collection, Iterable

from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.limits import MAX_COMPUTED_BYTES

_KIB = 1024
NEGLIGIBLE_BYTES = 256
"""About what a node and its small constants take in a file."""
TABLE_SUFFIX = "_precomputed"
"""It ends the name of a folded constant that is larger than what it was computed from."""


class GrowthBudget:
    """A model may grow by 5% and 48 KiB in all, and by 2% or 32 KiB in one rewrite.

    That is for tables computed from small constants, such as attention masks. A rewrite that reads a
    stored weight of over 1 KiB may add only 1 KiB, so no weight is widened or stored twice.
    """

    def __init__(self, stored_bytes: int, constants: Iterable[Value]) -> None:
        # The tables of an earlier run count as growth, or every run could add as much again.
        tables = [value.constant for value in constants if value.name and TABLE_SUFFIX in value.name]
        spent = sum(table.nbytes for table in tables if table is not None)
        stored_bytes -= spent
        self._per_rewrite = max(stored_bytes // 50, 32 * _KIB)
        self._left = stored_bytes // 20 + 48 * _KIB - spent

    def allows(self, new_bytes: int, consumed: Collection[Value] = ()) -> bool:
        """Whether constants of this size may take the place of one use of each of `consumed`."""
        if new_bytes <= NEGLIGIBLE_BYTES:
            return True
        tensors = [value.constant for value in consumed if value.constant is not None]
        reads_weight = any(tensor.header is not None and tensor.nbytes > _KIB for tensor in tensors)
        limit = min(_KIB if reads_weight else self._per_rewrite, max(self._left, 0))
        return _growth(new_bytes, consumed) <= limit and new_bytes <= MAX_COMPUTED_BYTES

    def spend(self, new_bytes: int, consumed: Collection[Value] = ()) -> None:
        """Charge for a rewrite that is certain, while `consumed` still have their readers."""
        if new_bytes > NEGLIGIBLE_BYTES:
            self._left -= _growth(new_bytes, consumed)


def _growth(new_bytes: int, consumed: Collection[Value]) -> int:
    return new_bytes - sum(v.constant.nbytes for v in consumed if v.constant is not None and v.uses == 1)
