"""What can go wrong around a conversion."""

from burnish.pipeline.errors import BurnishError


class QueueError(BurnishError):
    """Redis cannot be used, or does not know the batch."""


class QueueOutageError(QueueError):
    """Redis does not answer, and may again later."""


class QueueFullError(QueueError):
    """Redis has reached its memory limit."""


class StoreError(BurnishError):
    """A source or a destination cannot be used."""


class StoreOutageError(StoreError):
    """A store does not answer, and may again later."""


class EngineError(BurnishError):
    """This host cannot run jobs as it was asked to."""
