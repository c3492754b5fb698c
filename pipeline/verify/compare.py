"""Compares one output of the result with the original's."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.pipeline.verify.noise import allowance, is_as_large, movement
from burnish.pipeline.verify.tolerance import Tolerance
from burnish.pipeline.verify.trial import is_float


class Kind(Enum):
    TYPE = auto()
    """Also rank, which no random draw changes."""
    SIZE = auto()
    VALUE = auto()
    TIE = auto()
    """So few integers differ that rounding may have tipped a near tie."""
    CHAOS = auto()
    """The original misses the tolerance by about as much when the last bits of its inputs change."""


@dataclass(frozen=True)
class Difference:
    kind: Kind
    text: str
    """Ends a sentence that begins with the output's name."""


class Comparison:
    """Finds differences, and remembers the largest that it let pass."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self.largest = 0.0
        self.atol = tolerance.atol or 0.0
        """The widest absolute tolerance that any output was given."""

    def difference(self, wanted: Any, got: Any, nudged: Any = None) -> Difference | None:
        if _type_name(wanted) != _type_name(got):
            return Difference(Kind.TYPE, f"is {_type_name(got)}, not {_type_name(wanted)}")
        if wanted is None:
            return None
        if isinstance(wanted, dict):
            if wanted.keys() != got.keys():
                return Difference(Kind.SIZE, "has other keys")
            return self.difference(np.array([*wanted.values()]), np.array([got[key] for key in wanted]))
        if isinstance(wanted, list):
            if len(wanted) != len(got):
                return Difference(Kind.SIZE, f"has {len(got)} items, not {len(wanted)}")
            found = filter(None, map(self.difference, wanted, got))
            return min(found, key=lambda difference: difference.kind.value, default=None)
        return self._of_arrays(wanted, got, nudged)

    def _of_arrays(self, wanted: NDArray[Any], got: NDArray[Any], nudged: Any) -> Difference | None:
        if wanted.shape != got.shape:
            kind = Kind.SIZE if wanted.ndim == got.ndim else Kind.TYPE
            return Difference(kind, f"has shape {list(got.shape)}, not {list(wanted.shape)}")
        return self._of_floats(wanted, got, nudged) if is_float(wanted) else self._of_exact(wanted, got)

    def _of_exact(self, wanted: NDArray[Any], got: NDArray[Any]) -> Difference | None:
        wrong = np.flatnonzero(wanted != got)
        if not wrong.size:
            return None
        kind = Kind.TIE if wrong.size <= math.floor(self._tolerance.tipped * wanted.size) else Kind.VALUE
        first = int(wrong[0])
        values = f"{got.item(first)!r:.40}, not {wanted.item(first)!r:.40}"
        return Difference(kind, _describe(wanted, wrong.size, first, values))

    @np.errstate(all="ignore")
    def _of_floats(self, wanted: NDArray[Any], got: NDArray[Any], nudged: Any) -> Difference | None:
        wide = np.float64 if wanted.itemsize == 8 else np.float32
        before, after = wanted.ravel().astype(wide, copy=False), got.ravel().astype(wide, copy=False)
        atol = self._tolerance.absolute(before)
        self.atol = max(self.atol, atol)
        unequal = np.flatnonzero((before != after) & ~(np.isnan(before) & np.isnan(after)))
        if not unequal.size:
            return None
        expected = before[unequal].astype(np.float64)
        distances = np.abs(after[unequal].astype(np.float64) - expected)
        allowed = atol + self._tolerance.rtol * np.abs(expected)
        wrong = ~np.isfinite(distances) | (distances > allowed)
        kind = Kind.VALUE
        if wrong.any() and isinstance(nudged, np.ndarray) and nudged.shape == wanted.shape:
            moved = movement(before, nudged.ravel())
            if (moved > atol + self._tolerance.rtol * np.abs(before)).any() and is_as_large(moved, distances):
                kind = Kind.CHAOS
            allowed += allowance(moved)[unequal]
            wrong = ~np.isfinite(distances) | (distances > allowed)
        if not wrong.any():
            self.largest = max(self.largest, float(distances.max()))
            return None
        worst = int(np.argmax(np.where(wrong, distances, -1)))
        at = int(unequal[worst])
        values = f"{after[at]:.7g}, not {before[at]:.7g}"
        if np.isfinite(distances[worst]):
            values += f" (off by {distances[worst]:.3g}, where {allowed[worst]:.3g} is allowed)"
        return Difference(kind, _describe(wanted, int(wrong.sum()), at, values))


def _type_name(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "string" if value.dtype.kind == "O" else value.dtype.name
    return {list: "a sequence", dict: "a map", type(None): "absent"}.get(type(value), type(value).__name__)


def _describe(wanted: NDArray[Any], count: int, at: int, values: str) -> str:
    index = [int(i) for i in np.unravel_index(at, wanted.shape)]
    return f"differs in {count:,} of {wanted.size:,} elements: at {index} it is {values}"
