"""Reads the Parquet columns that need no conversion by Spark. Tasks use Arrow, so the values bypass the JVM."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession

from freshrank.periods import Period
from freshrank.records.manifest import File
from freshrank.records.schema import Schema
from freshrank.storage.location import Location
from freshrank_jobs.extract.parquet_files import common_schema, naming, parquet_file

VALUES_A_READ = 2_000_000

# This maps each directly read column to the Arrow type that it is converted to.
Direct = Mapping[str, pa.DataType]


def direct_columns(frame: DataFrame, files: list[Location], schema: Schema) -> Direct:
    """Find the columns that Arrow makes into the same keys and numbers as Spark would."""
    types = {field.name: field.dataType for field in frame.schema}
    offered = {name: feature.direct_type(types[name]) for name, feature in schema.logged.items() if name in types}
    wanted = {name: kind for name, kind in offered.items() if kind is not None}
    # What is a plain number or text to Spark may be a duration, say, or JSON to Arrow.
    stored = {field.name: field.type for field in common_schema(files)}
    return {name: kind for name, kind in wanted.items() if name in stored and _carries(kind, stored[name])}


def _carries(wanted: pa.DataType, stored: pa.DataType) -> bool:
    stored = stored.value_type if pa.types.is_dictionary(stored) else stored
    if wanted == pa.string():
        return stored in (pa.string(), pa.large_string(), pa.string_view())
    return bool(pa.types.is_integer(stored) or (pa.types.is_floating(stored) and wanted == pa.float32()))


def file_checksums(spark: SparkSession, files: Mapping[Period, list[Location]]) -> dict[Period, list[str]]:
    """Checksum each day's files on the executors, because Spark's digest of the rows omits direct columns."""
    paths = [path for day in files.values() for path in day]

    def checksums(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for at in (at for batch in batches for at in batch["id"].to_pylist()):
            file = File.of(paths[at])
            yield pa.record_batch({"id": [at], "checksum": [f"{file.size}-{file.crc32}"]})

    rows = spark.range(len(paths)).mapInArrow(checksums, "id long, checksum string").collect() if paths else []
    found = {paths[at]: checksum for at, checksum in rows}
    return {day: sorted(found[path] for path in own) for day, own in files.items()}


class DirectReader:
    """Reads one file forwards, holding no more of it than is asked for at a time."""

    def __init__(self, path: Location, columns: Direct) -> None:
        self.path, self._columns = path, columns
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._held, self._start = pa.record_batch({}), 0

    def take(self, rows: NDArray[np.int64]) -> pa.Table:
        """Return the rows with these ascending numbers. This is fastest when they follow those of the last call."""
        with naming(self.path):
            return pa.Table.from_batches(list(self._pieces(rows)))

    def _pieces(self, rows: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        if self._batches is None or rows[0] < self._start:
            self._batches = self._open(int(rows[0]))
        while len(rows):
            while rows[0] >= self._start + len(self._held):
                self._start, self._held = self._start + len(self._held), next(self._batches)
            count = np.searchsorted(rows, self._start + len(self._held))
            wanted, rows = rows[:count] - self._start, rows[count:]
            unbroken = wanted[-1] - wanted[0] + 1 == count
            yield self._held.slice(wanted[0], count) if unbroken else self._held.take(wanted)

    def _open(self, row: int) -> Iterator[pa.RecordBatch]:
        file = parquet_file(self.path)
        starts = np.cumsum([0, *(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))])
        first = int(np.searchsorted(starts, row, "right")) - 1
        self._held, self._start = pa.record_batch({}), int(starts[first])
        names = [name for name in file.schema_arrow.names if name in self._columns]
        size = max(VALUES_A_READ // len(self._columns), 1)
        return map(self._carried, file.iter_batches(size, range(first, file.num_row_groups), names, use_threads=False))

    def _carried(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.cast(pa.schema({name: self._columns[name] for name in batch.schema.names}), safe=False)
