"""One attempt at a Spark job: its engine, the folders that it fills, and what happens if Airflow gives it up."""

import math
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from freshrank.errors import FreshrankError, PermanentError
from freshrank.periods import Period
from freshrank.state.blobs import Blob
from freshrank.state.journal import Journal
from freshrank.storage.documents import Document
from freshrank.storage.files import attempt_path
from freshrank.storage.location import Location, Remote
from freshrank_jobs.context import Context
from freshrank_jobs.extract.engine import Engine

if TYPE_CHECKING:
    from pyspark import SparkContext

POLL_SECONDS = 2
_MISSING_DEPENDENCY = re.compile(r"No module named '[\w.]+'|Cannot run program \"[^\"]*\"")


class Attempt:
    """Nothing in its folders is seen before it is published."""

    def __init__(self, context: Context, input_bytes: int) -> None:
        self.context, self._claims = context, dict[str, Remote | None]()
        self._local = attempt_path(context.workspace.root / "records/days")
        start = partial(context.start_spark, input_bytes)
        self.engine = Engine(start, self.folder("scratch"))
        # A cluster fails a submitted application that never starts Spark. And only Spark knows what its settings say.
        if context.has_spark:
            start()
        if context.in_process:
            self.engine = replace(self.engine, driver_factor=math.inf)
        elif (spark := _running_spark()) and not str(spark.master).startswith("local"):
            self.engine = replace(self.engine, has_executors=True)

    def folder(self, name: str) -> Location:
        """Return a folder that tasks can fill."""
        if name not in self._claims:
            self._claims[name] = self.context.workspace.blobs[name].claim()
        return self._claims[name] or self._local / name

    def records(self, day: Period) -> Location:
        """Return the folder for a day's shards, whose revision has no name until all its rows are read."""
        return self.folder(f"records/{day}/new")

    def publish(self, folder: Location, blob: Blob, file: str, contents: Document) -> None:
        """Publish one of the folders, with a document that lists its contents."""
        local, place = (self._local / folder.name, folder) if isinstance(folder, Remote) else (folder, None)
        contents.write(local / file)
        blob.publish(local, place, self.require_wanted)

    def require_wanted(self) -> None:
        """Raise if Airflow has given up this attempt. Inside a transaction, the answer holds until the commit."""
        context = self.context
        if context.attempt is not None and Journal(context.workspace).reread(context.attempt).failure is not None:
            raise _GivenUpError("This attempt at extraction was given up while it ran, so it publishes nothing.")

    def clean_up(self) -> None:
        shutil.rmtree(self._local, ignore_errors=True)
        with suppress(OSError):
            self._local.parent.rmdir()
        with suppress(FreshrankError):  # Housekeeping removes what is left.
            for place in filter(None, self._claims.values()):
                self.context.workspace.blobs.abandon(place)


@contextmanager
def attempted(context: Context, input_bytes: int) -> Iterator[Attempt]:
    """Cancel Spark's jobs if Airflow gives up the attempt, and explain executors that lack the package."""
    attempt, done = Attempt(context, input_bytes), threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            try:
                attempt.require_wanted()
            except FreshrankError as error:  # With any other, the database may be away for a moment.
                if isinstance(error, _GivenUpError) and (spark := _running_spark()):
                    spark.cancelAllJobs()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield attempt
    except Exception as error:
        attempt.require_wanted()
        if lack := _MISSING_DEPENDENCY.search(str(error)):
            raise PermanentError(
                f"Spark's executors cannot run freshrank: {lack[0]}. Install the driver's version on each, and "
                "name its Python in spark.pyspark.python."
            ) from None
        raise
    finally:
        done.set()
        attempt.clean_up()


class _GivenUpError(FreshrankError):
    pass


def _running_spark() -> "SparkContext | None":
    return sys.modules["pyspark"].SparkContext._active_spark_context if "pyspark" in sys.modules else None
