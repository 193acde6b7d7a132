"""Lets the stages, which are used to a process of their own, run in the user's without leaving a trace."""

import logging
import os
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from freshrank.settings import Settings
from freshrank.startup import output_to
from freshrank.storage.files import scratch
from freshrank_jobs.spark import local_session

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log, _TENSORFLOW_LOG = logging.getLogger("freshrank"), logging.getLogger("tensorflow")


@contextmanager
def contained() -> Iterator[None]:
    """Show freshrank's own messages and none of the frameworks', and afterwards undo what they have set."""
    sys.stdout.flush()
    with _restored(), output_to(Path(os.devnull)) as terminal, ExitStack() as undo:
        warnings.simplefilter("ignore")
        # A notebook has a stream of its own, which does not go through the file descriptor.
        handler = logging.StreamHandler(terminal if sys.stderr is sys.__stderr__ else sys.stderr)
        handler.addFilter(lambda record: "no earlier model" not in record.getMessage())  # Here, there never is one.
        undo.callback(_TENSORFLOW_LOG.removeFilter, _drop)
        _TENSORFLOW_LOG.addFilter(_drop)
        undo.callback(log.setLevel, log.level)
        undo.callback(setattr, log, "propagate", log.propagate)
        undo.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        log.propagate = False
        yield


def start_spark(input_bytes: int) -> "SparkSession":
    """Return the process's Spark, or start a local one. That stays up, since the next frame may need it too."""
    with _restored(), scratch() as home:
        return local_session(Settings(home=home), input_bytes)


def _drop(record: logging.LogRecord) -> bool:
    return False


@contextmanager
def _restored() -> Iterator[None]:
    """Training seeds the random generators, Spark takes over Ctrl-C, and both set variables and add log handlers."""
    variables, handlers, on_interrupt = dict(os.environ), list(logging.root.handlers), signal.getsignal(signal.SIGINT)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        logging.root.handlers[:] = handlers
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        with suppress(ValueError, TypeError):  # Only the main thread has handlers, and only Python's can be put back.
            signal.signal(signal.SIGINT, on_interrupt)
