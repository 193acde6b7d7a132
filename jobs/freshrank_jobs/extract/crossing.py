"""Chooses what `wide_crosses: auto` stands for, from a sample of the rows that a run is about to extract."""

import logging
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.features.keys import encode_values
from freshrank.features.pairs import useful_pairs
from freshrank.logs.input_files import InputFiles
from freshrank.records.schema import UNKNOWN_LABEL, Schema, label_column
from freshrank.spec import Spec
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.reading import packed, unpacked

log = logging.getLogger("freshrank")
SAMPLE_ROWS, LEAST_ROWS, LEAST_ROWS_A_TASK = 200_000, 2000, 1000
MOST_CROSSES = 16
# A cross costs about as much as another feature. So a day of more bytes than this gets one for every so many features.
LARGE_DAY_BYTES, FEATURES_A_CROSS = 200 << 20, 20
_DAY, _TIME, _LABEL = "day", "time", "label"


def crossable(spec: Spec) -> list[str]:
    return [name for name in spec.features.categorical if name not in spec.features.training_only]


def find_crosses(spec: Spec, input_files: InputFiles, given: DataFrame, batcher: Batcher) -> list[list[str]] | None:
    """Return None if the logs have no usable row."""
    columns, last_day = crossable(spec), input_files.day
    quota = max(
        SAMPLE_ROWS // (len(batcher.tasks) or given.sparkSession.sparkContext.defaultParallelism), LEAST_ROWS_A_TASK
    )

    def first_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        schema, left = Schema.of(spec), quota
        for batch in (
            each for each in batcher.batches(batches) if each.day and each.day <= last_day and len(each.time)
        ):
            rows = batch.values.slice(0, left)
            encoded = (encode_values(name, rows[schema.inputs[name]].combine_chunks()) for name in columns)
            sample = {str(at): keys[indices] for at, (keys, indices) in enumerate(encoded)}
            sample |= {_DAY: pa.repeat(batch.day, len(rows)), _TIME: batch.time[:left]}
            yield pa.record_batch({"rows": packed(pa.table(sample | {_LABEL: rows[label_column(spec.main_label)]}))})
            if not (left := left - len(rows)):
                return

    # Where there are many tasks, each is large, and only some are read.
    samples = (
        given.where(sql.spark_partition_id() < SAMPLE_ROWS // LEAST_ROWS_A_TASK)
        .mapInArrow(first_rows, "rows binary")
        .toArrow()
    )
    if not len(samples):
        return None
    rows = pa.concat_tables(map(unpacked, samples["rows"])).sort_by([(_DAY, "ascending"), (_TIME, "ascending")])
    rows = rows.slice(0, int(len(rows) * (1 - spec.holdout.fraction)))[
        -SAMPLE_ROWS:
    ]  # The newest will judge the model.
    rows = rows.filter(rows[_LABEL].to_numpy() != UNKNOWN_LABEL)
    if len(rows) < LEAST_ROWS:
        return []
    is_large = spec.logs.by_day and input_files.logs[last_day].size > LARGE_DAY_BYTES
    most = len(spec.features.columns) // FEATURES_A_CROSS if is_large else MOST_CROSSES
    keys = {name: rows[str(at)].to_numpy() for at, name in enumerate(columns)}
    declared = [set(cross) for cross in spec.features.crosses]
    found = [pair for pair in useful_pairs(keys, rows[_LABEL].to_numpy() > 0, most) if set(pair) not in declared]
    if found:
        log.info("These pairs are crossed: %s.", ", ".join(map(" x ".join, found)))
    return found
