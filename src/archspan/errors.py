"""The failures that users can act on. Each carries the exit status that the command line gives it."""

from typing import Any


class ArchspanError(Exception):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    status = 1


class RunError(ArchspanError):
    """The job failed while running."""


class InputError(ArchspanError):
    """Bad settings or input. The message names the key, or the file and line, and the cure."""

    status = 2


class GateMissed(ArchspanError):
    """A measurement ended, and its `result` is short of a gate. Every rank raises it."""

    status = 3

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result


class SharedInputError(InputError):
    """Every rank of a job raises this one, so one of them showing it is enough."""
