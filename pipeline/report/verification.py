"""What a report says of verification."""

from typing import Literal

from burnish.pipeline.report.record import Record


class Verification(Record):
    """Whether the result was seen to compute what the original does."""

    status: Literal["verified", "unverified"]
    reason: str | None = None
    """Why it is unverified."""
    max_difference: float | None = None
    rtol: float | None = None
    atol: float | None = None
    runs: int = 0
    """How many sets of inputs were compared."""
