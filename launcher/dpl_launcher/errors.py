"""Defines the one error that the launcher raises."""

NO_PROGRAM = "found no program"


class LaunchError(RuntimeError):
    """The job cannot start as asked. The message names the cause and, if known, the remedy."""
