"""Writes one shard: its records, its key counts and a few raw rows."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from freshrank.periods import Period, day_number
from freshrank.records import tfrecord
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import File, Shard
from freshrank.records.moments import Moments
from freshrank.records.packing import RECORD_ROWS, pack
from freshrank.records.schema import Schema
from freshrank.storage import staged_file

SAMPLE_ROWS = 100


def write_shard(tables: Iterable[pa.Table], schema: Schema, day: Period, stem: Path, first_row_id: int) -> Shard:
    """Write `stem.*` from tables of any size. The same rows give the same bytes, so a repeated task does no harm."""
    records, counts, sample = (Path(f"{stem}.{end}") for end in ("tfrecord.gz", "keys.parquet", "sample.parquet"))
    key_counts, moments = [], []
    rows, positives = 0, np.zeros(len(schema.labels), np.int64)
    with (
        staged_file(records) as attempt,
        attempt.open("wb") as file,
        igzip.IGzipFile(filename="", fileobj=file, mode="wb", compresslevel=1, mtime=0) as compressed,
    ):
        for table in _in_record_sizes(tables):
            if not rows:
                with staged_file(sample) as sample_attempt:
                    pq.write_table(table.slice(0, SAMPLE_ROWS).select(list(schema.inputs.values())), sample_attempt)
            record = pack(table, schema, first_row_id + rows)
            compressed.write(tfrecord.frame(tfrecord.example({k: v.tobytes() for k, v in vars(record).items()})))
            fields = np.repeat(np.arange(schema.fields, dtype=np.int32), record.keys_per_field)
            seen = np.full(len(fields), math.floor(day_number(day)), np.int32)
            key_counts.append(KeyCounts(record.keys, fields, record.key_counts(), seen))
            moments.append(Moments.of(record.numbers))
            positives += record.labels.sum(1, dtype=np.int64)
            rows += table.num_rows
    with staged_file(counts) as attempt:
        merge_counts(key_counts).write(attempt)
    return Shard(
        records=File.of(records),
        key_counts=File.of(counts),
        sample=File.of(sample),
        rows=rows,
        positives=positives.tolist(),
        moments=Moments.merge(moments),
    )


def _in_record_sizes(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    rest = None
    for table in tables:
        rest = table if rest is None else pa.concat_tables([rest, table])
        while rest.num_rows >= RECORD_ROWS:
            yield rest.slice(0, RECORD_ROWS)
            rest = rest.slice(RECORD_ROWS)
    if rest is not None and rest.num_rows:
        yield rest
