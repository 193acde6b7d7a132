"""Writes one shard: its records, its key counts, a few raw rows, and each row's fingerprint and what was served."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freshrank.periods import Period, day_number
from freshrank.records.fingerprints import CONTENT, FINGERPRINT, MAIN_LABEL, STORED
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import File, Records, Shard, Slice
from freshrank.records.packing import Packer, gzipped, segment_columns
from freshrank.records.scaling import moments_of
from freshrank.records.schema import UNKNOWN_LABEL, Schema
from freshrank.records.served import VERSION
from freshrank.storage.files import staged_file

SAMPLE_ROWS = 100
SEGMENT_VALUES = 20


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
