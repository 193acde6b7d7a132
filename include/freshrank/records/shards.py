"""Writes and fetches shards. A shard has records, key counts, a few raw rows, fingerprints and what was served.

TensorFlow reads neither HDFS nor S3, so shards there are downloaded ahead of it, and dropped once they are read.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.times import Micros
from freshrank.logs.values import as_numbers
from freshrank.periods import Period, day_number
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import File, Moments, Records, Shard, Slice, joined, sample_of
from freshrank.records.packing import Packer, gzipped, segment_columns
from freshrank.records.row_hashes import CONTENT, FINGERPRINT, MAIN_LABEL, STORED
from freshrank.records.schema import ANONYMOUS, Schema
from freshrank.spec.logs import Logs
from freshrank.storage.files import scratch, staged_file
from freshrank.storage.location import TRANSFERS_AT_ONCE

SAMPLE_ROWS = 100
SEGMENT_VALUES = 20
VERSION, SCORE, WINDOW = "_served_version", "_served_score", "_served_window"
UNKNOWN = 0
WINDOW_MICROS = 10 * 60 * 10**6


def write_shard(rows: pa.Table, schema: Schema, day: Period, stem: Path) -> Shard:
    """Write `stem.*`. The same rows give the same bytes, so a repeated task does no harm."""

    def written(ending: str, write: Callable[[Path], object]) -> File:
        with staged_file(path := Path(f"{stem}.{ending}")) as attempt:
            write(attempt)
        return File.of(path)

    def write_records(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(map(gzipped, packer.records()))

    packer, served, fingerprints = Packer(rows, schema), None, None
    order, seen = np.argsort(packer.keys), np.full(len(packer.keys), math.floor(day_number(day)), np.int32)
    counts = KeyCounts(packer.keys.take(order), packer.fields.take(order), packer.counts.take(order), seen)
    if VERSION in rows.column_names:
        served = written("served.parquet", partial(pq.write_table, pa.table(ServedRows.of(rows, packer)._asdict())))
    if FINGERPRINT in rows.column_names:
        marks = rows.select(STORED.names).cast(STORED)
        write = partial(pq.write_table, marks, use_dictionary=[MAIN_LABEL], compression="none", write_statistics=False)
        fingerprints = written("fingerprints.parquet", write)
    unknown = np.count_nonzero(packer.labels == UNKNOWN_LABEL, 1)
    return Shard(
        records=written("tfrecord.gz", write_records),
        key_counts=written("keys.parquet", counts.write),
        sample=written("sample.parquet", partial(pq.write_table, _as_requested(rows.slice(0, SAMPLE_ROWS), schema))),
        rows=rows.num_rows,
        lookups=int(packer.counts.sum()),
        positives=np.count_nonzero(packer.labels == 1, 1).tolist(),
        unknown=unknown.tolist() if unknown.any() else [],
        moments=moments_of(packer.numbers),
        missing=packer.missing,
        segments=[_commonest(column) for column in segment_columns(rows)],
        served=served,
        fingerprints=fingerprints,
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
    """What live quality needs of a shard's rows: the version and the score that the logs say were served."""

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

    @classmethod
    def of(cls, rows: pa.Table, packer: Packer) -> Self:
        windows, versions = (rows[name].to_numpy().astype(np.int64) for name in (WINDOW, VERSION))
        users = packer.groups if len(packer.groups) else np.full(len(rows), ANONYMOUS)
        return cls(packer.ids, users, windows, versions, rows[SCORE].to_numpy(), packer.labels[0], packer.weights)


def served_columns(versions: pa.Array, scores: pa.Array, times: Micros, logs: Logs) -> dict[str, pa.Array]:
    """A value that cannot be read becomes unknown, and costs training no row."""
    numbers, chances = (as_numbers(text, logs.decimal, {"": ""})[0].to_numpy(False) for text in (versions, scores))
    is_whole = (numbers > 0) & (numbers < 2**53) & (numbers == np.floor(numbers))
    return {
        VERSION: pa.array(np.where(is_whole, numbers, UNKNOWN).astype(np.int64)),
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


@contextmanager
def fetched(records: Records, slices: Sequence[Slice]) -> Iterator[Records]:
    """Yield local records in which TensorFlow can read these slices."""
    files = [(part, shard.records, part.path(records, shard.records)) for part in slices for shard in part.shards]
    if all(isinstance(path, Path) for _, _, path in files):
        yield records
        return

    def fetch(number: int) -> None:
        part, file, source = files[number]
        copy = cache / part.day / part.revision / file.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            copy.symlink_to(source)
        else:
            part.download(records, file, copy)

    with scratch() as cache:
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(fetch, range(len(files))))
        yield cache


def streamed(records: Records, slices: Sequence[Slice], cache_bytes: int) -> Iterator[tuple[Records, list[Slice]]]:
    """Yield the slices in groups, each with its local folder. The next group is fetched while one is read."""
    stretches = list(_stretches(slices, cache_bytes // 2))
    held = [ExitStack() for _ in stretches]

    def fetch(number: int) -> Records | None:
        return held[number].enter_context(fetched(records, stretches[number])) if number < len(held) else None

    with ExitStack() as everything:
        for stack in held:
            everything.push(stack)
        ahead = everything.enter_context(ThreadPoolExecutor(1))
        number, upcoming = 0, ahead.submit(fetch, 0)
        while folder := upcoming.result():
            upcoming = ahead.submit(fetch, number + 1)
            yield folder, stretches[number]
            held[number].close()
            number += 1


def key_counts(records: Records, slices: Sequence[Slice]) -> Iterator[KeyCounts]:
    """Yield the key counts of each shard in order, reading a few files at a time."""
    files = [(part, shard.key_counts) for part in slices for shard in part.shards]
    for start in range(0, len(files), TRANSFERS_AT_ONCE):
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            paths = [part.path(records, file) for part, file in files[start : start + TRANSFERS_AT_ONCE]]
            counts = list(pool.map(KeyCounts.read, paths))
        yield from counts


def sampled_counts(records: Records, slices: Sequence[Slice]) -> KeyCounts:
    return merge_counts(key_counts(records, sample_of(slices)))


def _stretches(slices: Sequence[Slice], most_bytes: int) -> Iterator[list[Slice]]:
    shards, size = list[Slice](), 0
    for part in slices:
        for shard in part.shards:
            if shards and size + shard.records.size > most_bytes:
                yield joined(shards)
                shards, size = [], 0
            shards.append(part.only(shard))
            size += shard.records.size
    if shards:
        yield joined(shards)
