"""Failures that the command reports in one message, without a traceback."""


class UsageError(ValueError):
    """A flag or a file cannot be used. The message says why and what to do."""


class DivergedError(RuntimeError):
    """The loss stopped being finite."""
