"""What goes wrong when Spark outlives its task, or runs on other machines."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from freshrank.errors import FreshrankError, PermanentError
from freshrank.state.journal import Journal
from freshrank_jobs.context import Context

SECONDS_BETWEEN_LOOKS = 2
_UNEQUIPPED = re.compile(r"No module named '[\w.]+'|Cannot run program \"[^\"]*\"")


def require_wanted(context: Context) -> None:
    """Refuse an attempt that Airflow has given up. Inside a transaction, it cannot be given up before that ends."""
    if _is_orphaned(context):
        raise FreshrankError("This attempt at extraction was given up while it ran, so it publishes nothing.")


@contextmanager
def supervised(spark: SparkSession, context: Context) -> Iterator[None]:
    """An orphaned driver hands the cluster back. Executors that lack the package are named as the cause."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_LOOKS):
            with suppress(FreshrankError):  # The database may be away for a moment.
                if _is_orphaned(context):
                    spark.sparkContext.cancelAllJobs()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except Exception as error:
        require_wanted(context)
        if lack := _UNEQUIPPED.search(str(error)):
            raise PermanentError(
                f"Spark's executors cannot run freshrank: {lack[0]}. Install the driver's version on each, and "
                "name its Python in spark.pyspark.python."
            ) from None
        raise
    finally:
        done.set()


def _is_orphaned(context: Context) -> bool:
    return context.attempt is not None and Journal(context.workspace).reread(context.attempt).failure is not None
