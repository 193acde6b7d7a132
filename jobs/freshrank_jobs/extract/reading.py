"""Reads parts as tasks do, and adds to their rows the columns that Spark has computed. Nothing here starts Spark."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import FreshrankError
from freshrank.logs import files
from freshrank.logs.column_types import conformed, plain
from freshrank.logs.expanding import MADE, expanded
from freshrank.logs.faults import faults_of, whole, with_columns
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.parts import POSITION, Part, column_names
from freshrank.periods import Period
from freshrank.spec.logs import Expand

if TYPE_CHECKING:
    from freshrank_jobs.extract.joins import Joins

# The number of a row's part in its reader, and the period that the row was read for.
PART, DAY = "__part", "__day"
BOOKKEEPING = (PART, DAY, POSITION, FAULT, LINE)
TASKS, LEAST_TASK_BYTES, MOST_TASK_BYTES = 32, 8 << 20, 256 << 20


@dataclass(frozen=True)
class Reader:
    parts: Sequence[Part]
    days: Sequence[Period]  # the period of each part, or the run's own for a log that holds many
    expand: Expand | None = None
    most_rows: int | None = None  # of each task
    joins: "Joins | None" = None

    @property
    def columns(self) -> list[str]:
        return [*column_names(self.parts), *self.made.names]

    @property
    def made(self) -> pa.Schema:
        """Return the columns that are in none of the files."""
        return pa.schema([*(MADE if self.expand else ()), *(self.joins.columns if self.joins else ())])

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + (self.joins.size if self.joins else 0)

    def only(self, numbers: Sequence[int]) -> "Reader":
        return replace(self, parts=[self.parts[at] for at in numbers], days=[self.days[at] for at in numbers])

    def shares(self) -> list[range]:
        """Group the parts' numbers into tasks. The groups, and so the shards, are the same on every cluster."""
        sizes = np.array([part.size for part in self.parts]) + 1
        share = np.clip(sizes.sum() / TASKS, LEAST_TASK_BYTES, MOST_TASK_BYTES)
        return [range(*run) for run in runs((np.cumsum(sizes) - sizes / 2) // share)]

    def tasks(self, least: int) -> list[range]:
        """Group the parts' numbers into about `least` tasks or more, none much larger than a split."""
        if not self.parts:
            return []
        sizes = np.array([part.size for part in self.parts]) + 1
        shares = (np.cumsum(sizes) - sizes / 2) // min(sizes.sum() / least, files.SPLIT_BYTES)
        return [range(*run) for run in runs(shares)] if least > 1 or not self.most_rows else [range(len(sizes))]

    def read(self, numbers: Iterable[int], columns: Sequence[str] | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Yield the rows of these parts, with the part's number. By default, all used columns are read."""
        left, joins = self.most_rows or float("inf"), self.joins
        if joins and columns is not None and not set(columns) & set(joins.columns.names):
            joins = None
        for number in numbers:
            own = list(self.parts[number].sources) if columns is None else list(columns)
            own += [name for name in joins.inputs if name not in own] if joins else ()
            lists = [self.expand.shown, self.expand.clicked] if self.expand else []
            for logged in self.parts[number].read([*own, *lists]):
                for rows in expanded_by_pieces(logged, self.expand, own) if self.expand else [logged]:
                    rows = rows.slice(0, int(min(left, len(rows))))
                    yield from (
                        (number, piece) for piece in (joins.apply(rows, self.days[number]) if joins else [rows])
                    )
                    if (left := left - len(rows)) <= 0:
                        return

    def completed(self, shaped: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
        """Yield Spark's rows with their logged columns beside them. They come in order, so each part is read once."""
        cursor = None
        for table in shaped:
            for start, stop in runs(numbers := table[PART].to_numpy()):
                rows, number = table.slice(start, stop - start), int(numbers[start])
                if cursor is None or cursor.number != number:
                    cursor = _Cursor(self, number)
                for own, logged in cursor.beside(rows):
                    computed = {name: own[name] for name in own.column_names if name not in (PART, POSITION)}
                    if own[FAULT].null_count < len(own) or FAULT in logged.column_names:
                        computed[FAULT] = pc.coalesce(faults_of(logged), faults_of(own))
                    yield number, with_columns(logged, computed)


class _Cursor:
    """Reads one part forwards, and holds one of its tables at a time."""

    def __init__(self, reader: Reader, number: int) -> None:
        self.number, self._file = number, reader.parts[number].file.location
        self._tables = (rows for _, rows in reader.read([number]))
        self._held, self._positions = pa.table({}), np.array([-1])

    def beside(self, rows: pa.Table) -> Iterator[tuple[pa.Table, pa.Table]]:
        while len(rows):
            wanted = rows[POSITION].to_numpy()
            while wanted[0] > self._positions[-1] and (held := next(self._tables, None)) is not None:
                self._held, self._positions = held, held[POSITION].to_numpy()
            at = np.searchsorted(self._positions, wanted[wanted <= self._positions[-1]])
            if not len(at) or (self._positions[at] != wanted[: len(at)]).any():
                raise FreshrankError(f"{self._file} changed while it was read. Run again once it is complete.")
            unbroken = (np.diff(at) == 1).all()
            yield rows.slice(0, len(at)), self._held.slice(at[0], len(at)) if unbroken else self._held.take(at)
            rows = rows.slice(len(at))


def expanded_by_pieces(rows: pa.Table, expand: Expand, kept: list[str]) -> Iterator[pa.Table]:
    """Expand as many requests at a time as give a table of the usual size."""
    start, count = 0, 100
    while start < len(rows):
        yield (piece := expanded(rows.slice(start, count), expand, [*kept, LINE]))
        start, count = start + count, max(count * files.VALUES_A_READ // (len(piece) * max(piece.num_columns, 8)), 1)


def packed(rows: pa.Table | pa.RecordBatch, compression: str | None = None) -> pa.Array:
    """Serialise rows as an array of one value, which passes through Spark at almost no cost."""
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink := io.BytesIO(), rows.schema, options=options) as stream:
        stream.write(rows)
    offsets = pa.py_buffer(np.array([0, sink.tell()], np.int32))
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(sink.getbuffer())])


def unpacked(content: pa.Scalar) -> pa.Table:
    return pa.ipc.open_stream(content.as_buffer(), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def in_plain_types(rows: pa.Table) -> pa.Table:
    return pa.table({f.name: conformed(whole(rows[f.name]), plain(f.type)) for f in rows.schema})


def runs(values: NDArray[np.number]) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of equal values."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)] if len(values) else [])
