"""Failures that come with a message for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class BurnishError(Exception):
    """The base of every error that burnish raises on purpose."""


class BadInputError(BurnishError):
    """A model or edge list is damaged, invalid or past a limit."""


class SourceChangedError(BurnishError):
    """A file changed while its job was reading it, so another attempt may succeed."""


class OptionError(BurnishError):
    """An option is wrong whatever the model."""


class ConversionError(BurnishError):
    """What was asked for cannot be done to this model."""


class PassError(ConversionError):
    """A pass failed."""


class VerificationError(ConversionError):
    """The result differs from the original, or had to be verified and could not be."""


@contextmanager
def about(name: str) -> Iterator[None]:
    """Begin the message of any failure within by the name of the file that it concerns."""
    try:
        yield
    except (BadInputError, ConversionError, SourceChangedError) as error:
        error.args = (f"{name}: {error}",)
        raise
