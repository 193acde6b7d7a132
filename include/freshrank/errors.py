"""Failures that are shown as one message, with an exit code and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class FreshrankError(Exception):
    """Something failed that a retry may get past, such as a server that did not answer."""

    exit_code = 1
    retryable = True


class PermanentError(FreshrankError):
    """Something failed that will fail again until a person acts."""

    retryable = False


class DamagedError(PermanentError):
    """Something that freshrank stored is missing or cannot be read."""


class NewerFormatError(PermanentError):
    """Something was stored by a later freshrank."""


class LeaseLostError(FreshrankError):
    """This process stalled for so long that another took over its work."""


class OutOfMemoryError(FreshrankError):
    """The kernel killed a process of a pod that had reached its memory limit."""


class InputError(PermanentError):
    """The spec, the logs or an argument is wrong."""

    exit_code = 2


class RefusedError(PermanentError):
    """All worked, but the model or its data is not fit to go live."""

    exit_code = 3


def error_summary(error: BaseException) -> str:
    """Return the one line that matters of a framework's exception, which often runs to pages."""
    asides = ("[[", "Query-invoked autoflush")  # TensorFlow's and SQLAlchemy's
    lines = [line for line in map(str.strip, str(error).splitlines()) if line and not any(a in line for a in asides)]
    if not lines:
        return type(error).__name__
    # TensorFlow opens with "Graph execution error:", and gives the cause last.
    return (lines[-1] if lines[0].endswith(":") else lines[0])[:400]


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """End the program with an error's exit code. Its message is the last line of output, where Airflow looks for it."""
    try:
        yield
    except FreshrankError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
