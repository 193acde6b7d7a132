"""Writes one shard: its records, its key counts, a few raw rows, and each row's fingerprint and what was served."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.logs.times import Micros
from freshrank.logs.values import as_numbers
from freshrank.periods import Period, day_number
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import File, Moments, Records, Shard, Slice
from freshrank.records.packing import Packer, gzipped, segment_columns
from freshrank.records.row_hashes import CONTENT, FINGERPRINT, MAIN_LABEL, STORED
from freshrank.records.schema import UNKNOWN_LABEL, Schema
from freshrank.spec.logs import Logs
from freshrank.storage.files import staged_file

SAMPLE_ROWS = 100
SEGMENT_VALUES = 20
VERSION, SCORE, WINDOW = "_served_version", "_served_score", "_served_window"
UNKNOWN = 0
WINDOW_MICROS = 10 * 60 * 10**6


def write_shard(rows: pa.Table, schema: Schema, day: Period, stem: Path) -> Shard:
    """Write `stem.*`. The same rows give the same bytes, so a repeated task does no harm."""
    records, counts, sample = (Path(f"{stem}.{end}") for end in ("tfrecord.gz", "keys.parquet", "sample.parquet"))
    packer = Packer(rows, schema)
    with staged_file(records) as attempt, attempt.open("wb") as file:
        file.writelines(map(gzipped, packer.records()))
    with staged_file(counts) as attempt:
        order, seen = np.argsort(packer.keys), np.full(len(packer.keys), math.floor(day_number(day)), np.int32)
        KeyCounts(packer.keys.take(order), packer.fields.take(order), packer.counts.take(order), seen).write(attempt)
    with staged_file(sample) as attempt:
        pq.write_table(_as_requested(rows.slice(0, SAMPLE_ROWS), schema), attempt)
    served = Path(f"{stem}.served.parquet") if VERSION in rows.column_names else None
    if served:
        with staged_file(served) as attempt:
            pq.write_table(packer.served(rows).as_table(), attempt)
    fingerprints = Path(f"{stem}.fingerprints.parquet") if FINGERPRINT in rows.column_names else None
    if fingerprints:
        with staged_file(fingerprints) as attempt:
            pq.write_table(
                rows.select(STORED.names).cast(STORED),
                attempt,
                use_dictionary=[MAIN_LABEL],
                compression="none",
                write_statistics=False,
            )
    unknown = np.count_nonzero(packer.labels == UNKNOWN_LABEL, 1)
    return Shard(
        records=File.of(records),
        key_counts=File.of(counts),
        sample=File.of(sample),
        rows=rows.num_rows,
        lookups=int(packer.counts.sum()),
        positives=np.count_nonzero(packer.labels == 1, 1).tolist(),
        unknown=unknown.tolist() if unknown.any() else [],
        moments=moments_of(packer.numbers),
        missing=packer.missing,
        segments=[_commonest(column) for column in segment_columns(rows)],
        served=File.of(served) if served else None,
        fingerprints=File.of(fingerprints) if fingerprints else None,
        content=int(rows[CONTENT].to_numpy().sum()) if fingerprints else None,
    )


def read_sample(records: Records, part: Slice) -> pa.Table:
    """Return the first rows of the slice's first shard, as a caller would send them."""
    return pq.ParquetFile(pa.BufferReader(part.path(records, part.shards[0].sample).read_bytes())).read()


def _commonest(values: pa.ChunkedArray) -> dict[str, int]:
    counts = pc.value_counts(pc.fill_null(values.cast(pa.string()), ""))
    first = pc.sort_indices(counts, [("counts", "descending"), ("values", "ascending")])[:SEGMENT_VALUES]
    return {entry["values"]: entry["counts"] for entry in counts.take(first).to_pylist()}


def _as_requested(rows: pa.Table, schema: Schema) -> pa.Table:
    """Return the model's inputs, as text where a request carries text."""
    texts = {column for column, feature in schema.logged.items() if feature.request_type[0] == "string"}
    return pa.table({to: rows[to].cast(pa.string()) if at in texts else rows[to] for at, to in schema.inputs.items()})


class ServedRows(NamedTuple):
    ids: NDArray[np.int64]
    users: NDArray[np.int64]  # keys, or ANONYMOUS
    windows: NDArray[np.int64]  # rows that share one were shown at about the same time
    versions: NDArray[np.int64]  # as the servers number them, or UNKNOWN
    scores: NDArray[np.float32]  # NaN where there is none
    labels: NDArray[np.uint8]  # the main one
    weights: NDArray[np.float32]

    @classmethod
    def read(cls, records: Records, shard: Slice) -> Self:
        """Read a slice of one shard, which must have the file."""
        assert shard.shards[0].served
        rows = pq.ParquetFile(pa.BufferReader(shard.read(records, shard.shards[0].served))).read()
        return cls(*(rows[name].to_numpy() for name in cls._fields))

    def as_table(self) -> pa.Table:
        return pa.table(self._asdict())


def served_columns(versions: pa.Array, scores: pa.Array, times: Micros, logs: Logs) -> dict[str, pa.Array]:
    """A value that cannot be read becomes unknown, and costs training no row."""
    numbers, chances = (as_numbers(own, logs.decimal, {"": ""})[0].to_numpy(False) for own in (versions, scores))
    whole = (numbers > 0) & (numbers < 2**53) & (numbers == np.floor(numbers))
    return {
        VERSION: pa.array(np.where(whole, numbers, UNKNOWN).astype(np.int64)),
        SCORE: pa.array(np.where(np.isfinite(chances), chances, np.nan).astype(np.float32)),
        WINDOW: pa.array(times // WINDOW_MICROS),
    }


def moments_of(numbers: NDArray[np.float32]) -> Moments:
    """Compute the moments of raw values of shape [features, rows], in blocks that fit the processor's cache."""
    return Moments.merge(_of_block(numbers[:, start : start + 4096]) for start in range(0, numbers.shape[1] or 1, 4096))


def _of_block(numbers: NDArray[np.float32]) -> Moments:
    finite = np.isfinite(numbers)
    values = (numbers.view(np.int32) * finite).view(np.float32)  # This is far quicker than `np.where`.
    logs = np.copysign(np.log1p(np.abs(values)), values).astype(np.float64)
    squares = np.einsum("fr,fr->f", logs, logs)
    return Moments(count=np.count_nonzero(finite, 1).tolist(), total=logs.sum(1).tolist(), squares=squares.tolist())


def mean_and_deviation(moments: Moments) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each feature's mean and standard deviation. A feature that never varies gets a deviation of 1."""
    count = np.maximum(moments.count, 1)
    mean = np.array(moments.total) / count
    deviation = np.sqrt(np.maximum(np.array(moments.squares) / count - mean**2, 0))
    return mean.astype(np.float32), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1).astype(np.float32)
