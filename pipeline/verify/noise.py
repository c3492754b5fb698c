"""Measures how much of an output is rounding error, which its magnitude does not show.

The mean of a normalized row is about 1e-8 and all error; a probability of 1e-8 is exact to six digits.
"""

from typing import Any

import numpy as np

from burnish.pipeline.verify.runtime import RuntimeFailureError, Session
from burnish.pipeline.verify.trial import Trial, is_float

# Not the maximum: a Floor that tips in one place must not excuse all the others.
_QUANTILE = 0.75
_STEP = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def measure_noise(session: Session, trial: Trial, *, half: bool) -> dict[str, float]:
    """Runs the original again with the last bits of its float inputs changed."""
    random = np.random.default_rng(0)
    least_step = _STEP["float16"] if half else 0
    nudged = {
        name: _nudge(value, max(_STEP[value.dtype.name], least_step), random)
        for name, value in trial.feed.items()
        if isinstance(value, np.ndarray) and value.dtype.name in _STEP
    }
    if not nudged:
        return {}
    try:
        moved = session.run(trial.feed | nudged)
    except RuntimeFailureError:
        return {}
    return {name: _distance(before, moved[name]) for name, before in trial.outputs.items()}


@np.errstate(all="ignore")
def _nudge(value: Any, step: float, random: np.random.Generator) -> Any:
    signs = random.integers(0, 2, value.shape, np.int8) * np.int8(2) - np.int8(1)
    wide = value.astype(np.float64 if value.itemsize == 8 else np.float32, copy=False)
    # Whole numbers are exact, and may be counts or labels.
    return np.where(wide == np.round(wide), wide, wide + wide * signs * step).astype(value.dtype)


@np.errstate(all="ignore")
def _distance(before: Any, after: Any) -> float:
    if not isinstance(before, np.ndarray) or not is_float(before) or before.shape != np.shape(after):
        return 0.0
    distances = np.abs(np.ravel(before).astype(np.float64) - np.ravel(after).astype(np.float64))
    distances = distances[np.isfinite(distances)]
    return float(np.quantile(distances, _QUANTILE)) if distances.size else 0.0
