"""Runs a job's tasks on Spark, or in this process if they have too little to read to pay for starting it.

Tasks send each other small tables as messages, and *spill* large ones as Arrow files in the job's scratch folder.
"""

import io
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from filelock import FileLock

from freshrank import errors
from freshrank.features.keys import compacted
from freshrank.history.events import range_of
from freshrank.logs.arrays import ENCODED, integers, whole
from freshrank.storage.location import Location, filling

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

DRIVER_BYTES = 16 << 20
DRIVER_THREADS = 8
# What is made of the logs is larger than their compressed files, and quicker to handle by as much as this.
DECODED_FACTOR = 32
# A message with this in place of a task's number passes through the remaining steps.
DRIVER = -1
T = TypeVar("T")
R = TypeVar("R")
Message = tuple[int, Any]
# How many tasks a step has, and what each does, given its number and the contents of its messages.
Step = tuple[int, Callable[[int, list[Any]], Iterable[Message]]]


@dataclass(frozen=True)
class Engine:
    start_spark: Callable[[], object] | None = None  # without it, all work is done in this process
    scratch: Location | None = None  # a folder that every task can reach, and that is removed after the job
    has_executors: bool = False  # if a cluster has given the job some already, they get even the smallest tasks
    driver_factor: float = 1  # this process takes on so many times DRIVER_BYTES

    def spark(self) -> "SparkSession":
        from pyspark.sql import SparkSession

        return SparkSession.builder.appName(str(self._context.appName)).getOrCreate()

    @cached_property
    def _context(self) -> "SparkContext":
        from pyspark import SparkContext

        assert self.start_spark
        self.start_spark()
        return SparkContext.getOrCreate()

    def map(self, work: Callable[[T], R], items: Sequence[T], size: float) -> list[R]:
        """Apply `work` to each item, in a task of its own. Together they read about `size` bytes."""
        if self.is_small(size) or not items:
            with ThreadPoolExecutor(DRIVER_THREADS) as pool:
                return list(pool.map(work, items))
        with task_errors():
            return self._context.parallelize(items, len(items)).map(work).collect()

    def shuffle(
        self, send: Callable[[T], Iterable[Message]], items: Sequence[T], size: float, *steps: Step
    ) -> list[Any]:
        """Make messages of each item, pass them through the steps, and return the contents of those that are left."""
        if self.is_small(size):
            messages = [message for item in items for message in send(item)]
            for tasks, work in steps:
                inboxes = defaultdict[int, list[Message]](list)
                for message in messages:
                    inboxes[max(message[0], 0)].append(message)
                messages = [sent for task in range(tasks) for sent in _received(work, task, inboxes.pop(task, []))]
            return [content for _, content in messages]
        sent = self._context.parallelize(items, max(len(items), 1)).flatMap(send)
        for tasks, work in steps:
            sent = sent.partitionBy(tasks, partial(max, 0)).mapPartitionsWithIndex(partial(_received, work))
        with task_errors():
            return sent.values().collect()

    def is_small(self, size: float) -> bool:
        return size <= (0 if self.has_executors else self.driver_factor * DRIVER_BYTES) or self.start_spark is None

    def after_reading(self, size: float) -> "Engine":
        """Return the engine for the later steps. Logs that were too small for Spark do not start it after all."""
        return replace(self, driver_factor=max(DECODED_FACTOR, self.driver_factor)) if self.is_small(size) else self

    def map_files(self, work: Callable[[T], R], items: Sequence[T], size: float) -> list[R]:
        groups = shares(items, [1] * len(items), len(items) / 32 + 1)
        return [result for group in self.map(lambda group: list(map(work, group)), groups, size) for result in group]

    def warm_up(self, size: float) -> None:
        """Start Spark and its Python workers, if a job of this size will need them."""
        self.map(abs, [0], size)


def shares(items: Sequence[T], sizes: Sequence[float], most: float) -> list[Sequence[T]]:
    """Group neighbouring items into tasks of about this size."""
    numbers = ((np.cumsum(sizes) - np.array(sizes) / 2) // most).tolist()
    return [[item for item, _ in group] for _, group in groupby(zip(items, numbers, strict=True), lambda pair: pair[1])]


def by_range(rows: pa.Table, key: str, ranges: int, label: object) -> Iterator[Message]:
    """Send each range of keys its rows, packed and with a label."""
    numbers = range_of(integers(rows, key), ranges).astype(np.uint16)
    rows, counts = rows.take(np.argsort(numbers, kind="stable")), np.bincount(numbers)
    for number in np.flatnonzero(counts).tolist():
        yield number, (label, packed(rows.slice(counts[:number].sum(), counts[number])))


def packed(rows: pa.Table) -> bytes:
    with pa.ipc.new_stream(sink := io.BytesIO(), rows.schema) as stream:
        stream.write(rows)
    return sink.getvalue()


def unpacked(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


@contextmanager
def task_errors() -> Iterator[None]:
    """Raise again the error that a task has raised. Only its text reaches the driver."""
    try:
        yield
    except Exception as error:
        if raised := re.search(r"^\s*freshrank\.errors\.(\w+Error): (.*)", str(error), re.MULTILINE):
            raise getattr(errors, raised[1])(raised[2]) from None
        if raised := re.search(r"^\s*OSError: (.*)", str(error), re.MULTILINE):  # such as a full disk
            raise OSError(raised[1]) from error
        raise


def _received(
    work: Callable[[int, list[Any]], Iterable[Message]], task: int, inbox: Iterable[Message]
) -> Iterator[Message]:
    messages = list(inbox)
    yield from (message for message in messages if message[0] == DRIVER)
    yield from work(task, [content for address, content in messages if address != DRIVER])


def spill(rows: pa.Table, scratch: Location, stem: str, compression: str | None = None) -> Location:
    """Each attempt at a task has names of its own, since a query may give it other rows."""
    name = f"{stem}-{uuid.uuid4().hex}.arrow"
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with filling(scratch) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(folder / name, rows.schema, options=options) as file:
            file.write(rows)
    return scratch / name


def read_spill(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    with pa.memory_map(str(file)) if isinstance(file, Path) else file.open("rb") as content:
        fields = list(map(pa.ipc.open_file(content).schema.get_field_index, columns or ()))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        rows = pa.ipc.open_file(content, options=options).read_all()
    return rows.select(columns) if columns else rows


def local_copy(file: Location) -> Path:
    """The tasks of an executor share one download, in a folder that Spark removes when the job ends."""
    if isinstance(file, Path):
        return file
    copy = Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], file.name)
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            file.download(copy.with_suffix(".part"))
            copy.with_suffix(".part").rename(copy)
    return copy


def with_small_dictionaries(rows: pa.Table) -> pa.Table:
    """Later steps look at each entry of a dictionary, so one that is large for its rows loses the unused ones."""
    columns = map(whole, rows.columns)
    small = [compacted(c) if c.type == ENCODED and 8 * len(c.dictionary) > len(c) else c for c in columns]
    return pa.table(small, rows.column_names)
