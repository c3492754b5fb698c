"""Measures how much of an output is rounding error, which its magnitude does not show.

The mean of a normalized row is about 1e-8 and all error; a probability of 1e-8 is exact to six digits.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from burnish.pipeline.verify.runtime import RuntimeFailureError, Session, Values
from burnish.pipeline.verify.trial import Trial

# Not the maximum: a Floor that tips in one place must not excuse all the others.
_QUANTILE = 0.75
_NEIGHBOURS = 2
_MARGIN = 10
_STEP = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def run_nudged(session: Session, feed: Values, *, half: bool) -> Values:
    """Runs the original again with the last bits of its float inputs changed."""
    random = np.random.default_rng(0)
    least_step = _STEP["float16"] if half else 0
    nudged = {
        name: _nudge(value, max(_STEP[value.dtype.name], least_step), random)
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and value.dtype.name in _STEP
    }
    if not nudged:
        return {}
    try:
        return session.run(feed | nudged)
    except RuntimeFailureError:
        return {}


@np.errstate(all="ignore")
def _nudge(value: Any, step: float, random: np.random.Generator) -> Any:
    signs = random.integers(0, 2, value.shape, np.int8) * np.int8(2) - np.int8(1)
    wide = value.astype(np.float64 if value.itemsize == 8 else np.float32, copy=False)
    # Whole numbers are exact, and may be counts or labels.
    return np.where(wide == np.round(wide), wide, wide + wide * signs * step).astype(value.dtype)


@np.errstate(all="ignore")
def error_gain(trial: Trial, *, half: bool) -> float:
    """How many times the original magnifies the nudge, relative to its outputs' magnitudes."""
    fed = [value.dtype.name for value in trial.feed.values() if isinstance(value, np.ndarray)]
    step = max(_STEP.get(name, 0) for name in (*fed, "float16" if half else "float32"))
    gains = [0.0]
    for name, nudged in trial.nudged.items():
        wanted = trial.outputs[name]
        if isinstance(wanted, np.ndarray) and wanted.dtype == np.float32 and wanted.shape == np.shape(nudged):
            finite = np.isfinite(wanted) & np.isfinite(nudged)
            moved, largest = (np.max(np.abs(a), where=finite, initial=0) for a in (nudged - wanted, wanted))
            gains.append(float(moved / largest) / step if largest else 0)
    return max(gains)


@np.errstate(all="ignore")
def movement(wanted: NDArray[Any], nudged: NDArray[Any]) -> NDArray[np.float64]:
    """How far the nudge moved each element of a flat output."""
    return np.asarray(np.nan_to_num(np.abs(nudged.astype(np.float64) - wanted), nan=0, posinf=0))


def allowance(moved: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each element, the error that another order of operations may well cause."""
    # One sample can be small by chance, so the neighbours and the bulk of the output have a say.
    nearby = sliding_window_view(np.pad(moved, _NEIGHBOURS), 2 * _NEIGHBOURS + 1).max(axis=1)
    return np.asarray(_MARGIN * np.maximum(nearby, np.quantile(moved, _QUANTILE)))


def is_as_large(moved: NDArray[np.float64], distances: NDArray[np.float64]) -> bool:
    """Whether the nudge did about as much in all as these distances, wherever it did it."""
    return bool(np.linalg.norm(distances) <= _MARGIN * np.linalg.norm(moved))
