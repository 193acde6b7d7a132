"""Handles Spark jobs that outlive their Airflow task, and executors that cannot run freshrank."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from freshrank.errors import FreshrankError, PermanentError
from freshrank.state.journal import Journal
from freshrank_jobs.context import Context

POLL_SECONDS = 2
_MISSING_DEPENDENCY = re.compile(r"No module named '[\w.]+'|Cannot run program \"[^\"]*\"")


def require_wanted(context: Context) -> None:
    """Raise if Airflow has given up this attempt. Inside a transaction, the answer holds until the commit."""
    if _is_orphaned(context):
        raise FreshrankError("This attempt at extraction was given up while it ran, so it publishes nothing.")


@contextmanager
def supervised(spark: SparkSession, context: Context) -> Iterator[None]:
    """Cancel Spark's jobs if Airflow gives up the attempt, and explain executors that lack the package."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            with suppress(FreshrankError):  # The database may be away for a moment.
                if _is_orphaned(context):
                    spark.sparkContext.cancelAllJobs()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except Exception as error:
        require_wanted(context)
        if lack := _MISSING_DEPENDENCY.search(str(error)):
            raise PermanentError(
                f"Spark's executors cannot run freshrank: {lack[0]}. Install the driver's version on each, and "
                "name its Python in spark.pyspark.python."
            ) from None
        raise
    finally:
        done.set()


def _is_orphaned(context: Context) -> bool:
    return context.attempt is not None and Journal(context.workspace).reread(context.attempt).failure is not None
