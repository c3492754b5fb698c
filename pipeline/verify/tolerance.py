"""How far a result may be from the original, given the precision that they compute in."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from burnish.pipeline.options import Options

# Values outside these bounds stand for "masked" or "no limit", and say nothing of an output's scale.
_MASKED = -5e3
_UNLIMITED = 1e30
_MOST_SAMPLED = 2**16

_ROUNDING_TO_INTEGERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear"})
_DECIDING = _ROUNDING_TO_INTEGERS | {
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Ceil", "Floor", "Round", "Sign"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `rtol` times itself, plus what `absolute` gives for its output."""

    rtol: float
    of_typical: float
    of_largest: float
    """A value near zero may be the difference of two as large as the largest, and carry their error."""
    least: float
    """Twice the type's smallest step."""
    tipped: float
    """The share of an integer output that may differ because rounding tipped a near tie."""
    atol: float | None = None

    def absolute(self, wanted: NDArray[Any]) -> float:
        if self.atol is not None:
            return self.atol
        magnitudes = np.abs(wanted[(wanted > _MASKED) & (wanted < _UNLIMITED) & (wanted != 0)])
        if not magnitudes.size:
            return self.least
        typical = np.median(magnitudes[:: (magnitudes.size // _MOST_SAMPLED) | 1])
        return max(self.of_typical * float(typical), self.of_largest * float(magnitudes.max()), self.least)


_DOUBLE = Tolerance(rtol=1e-6, of_typical=1e-6, of_largest=1e-7, least=0, tipped=0)
_FLOAT = Tolerance(rtol=1e-3, of_typical=2e-4, of_largest=5e-5, least=3e-45, tipped=1e-3)
_HALF = Tolerance(rtol=1e-2, of_typical=5e-2, of_largest=5e-3, least=1.2e-7, tipped=2e-2)
_BFLOAT = Tolerance(rtol=5e-2, of_typical=2e-1, of_largest=3e-2, least=2e-40, tipped=5e-2)
_BYTE = Tolerance(rtol=5e-2, of_typical=2.5e-1, of_largest=6e-2, least=1.2e-7, tipped=5e-2)
_BY_TYPE: dict[int, Tolerance] = {
    TensorProto.DOUBLE: _DOUBLE,
    TensorProto.FLOAT: _FLOAT,
    TensorProto.FLOAT16: _HALF,
    TensorProto.BFLOAT16: _BFLOAT,
    **{
        code: _BYTE for name, code in TensorProto.DataType.items() if name.startswith("FLOAT") and "E" in name
    },
}


def choose_tolerance(float_types: frozenset[int], operators: frozenset[str], options: Options) -> Tolerance:
    candidates = [_BY_TYPE[code] for code in float_types if code in _BY_TYPE]
    if operators & _ROUNDING_TO_INTEGERS:
        # The last bit of a float can move a quantized activation by a whole step, and later layers with it.
        candidates.append(_BYTE)
    narrowest = max(candidates, key=lambda tolerance: tolerance.of_typical, default=_FLOAT)
    return replace(
        narrowest,
        rtol=narrowest.rtol if options.rtol is None else options.rtol,
        atol=options.atol,
        tipped=narrowest.tipped if candidates and operators & _DECIDING else 0,
    )
