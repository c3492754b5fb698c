"""One set of inputs, and what the original gave for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.pipeline.verify.runtime import Values

_MOST_SHOWN = 4


@dataclass
class Trial:
    origin: str
    feed: Values
    outputs: Values
    nudged: Values = field(default_factory=dict)
    """The outputs once more, with the last bits of the inputs changed; empty if that was not tried."""

    def is_blank(self) -> bool:
        """Whether the outputs hold no value but NaN, and so would agree with any model's."""
        return not any(map(_has_values, self.outputs.values()))

    def is_spoilt(self) -> bool:
        """Whether some output is all NaN."""
        return any(array.size and not _has_values(array) for array in arrays(list(self.outputs.values())))

    def __str__(self) -> str:
        tensors = {name: value for name, value in self.feed.items() if isinstance(value, np.ndarray)}
        shown = [f"{name!r} {list(value.shape)}" for name, value in tensors.items()]
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN:] = ["..."]
        return f"{self.origin} ({', '.join(shown)})" if shown else self.origin


def is_float(array: NDArray[Any]) -> bool:
    """Also for bfloat16 and the other types that NumPy does not class as floats."""
    return "float" in array.dtype.name


def arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, list):
        for item in value:
            yield from arrays(item)
    elif isinstance(value, dict):
        yield np.array(list(value.values()))
    elif value is not None:
        yield np.asarray(value)


def _has_values(value: Any) -> bool:
    return any(array.size and not (is_float(array) and np.isnan(array).all()) for array in arrays(value))
