"""What a report says of the precision that a variant has lost."""

from burnish.pipeline.report.record import Record


class Fidelity(Record):
    """How far a variant's outputs are from its parent's, on inputs that calibration did not use."""

    error: float | None = None
    """The relative L2 error of the worst output; None if the model could not be run."""
