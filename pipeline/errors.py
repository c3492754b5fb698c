"""Failures that come with a message for the user, and that a second attempt would only repeat."""


class BurnishError(Exception):
    """The base of every error that burnish raises on purpose."""


class BadInputError(BurnishError):
    """A model or edge list is damaged, invalid or past a limit."""


class OptionError(BurnishError):
    """An option is wrong whatever the model."""


class ConversionError(BurnishError):
    """What was asked for cannot be done to this model."""


class PassError(ConversionError):
    """A pass failed."""


class VerificationError(ConversionError):
    """The result differs from the original, or had to be verified and could not be."""
