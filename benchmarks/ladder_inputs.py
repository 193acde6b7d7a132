"""The input pipelines of the ladder's lower rungs. Each gives the stock model's (indices, numbers) and labels."""

from pathlib import Path

import pyarrow.csv
import tensorflow as tf

from benchmarks.examples import example
from benchmarks.stock_keras import as_written
from benchmarks.workload import BATCH_SIZE, SCHEMA, Part, vocabulary
from freshrank.features.keys import salt
from freshrank_jobs.simulate.reference import NUMERIC, VALUES
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.batch import Batch
from freshrank_models.inputs.pipeline import THREADS, input_pipeline

Sample = tuple[tuple[tf.Tensor, tf.Tensor], tf.Tensor]
_FEATURES = {
    **dict.fromkeys([*VALUES, "clicked"], tf.io.FixedLenFeature([], tf.int64)),
    **dict.fromkeys(NUMERIC, tf.io.FixedLenFeature([], tf.float32)),
}


class Inputs:
    """Writes the rows in each format, with as many files as there are shards."""

    def __init__(self, folder: Path, part: Part) -> None:
        self._folder, self._part = folder, part
        keys, indices = vocabulary()
        self._index = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, indices), 0)
        self.files = {
            kind: [folder / f"{at}.{kind}" for at in range(len(part.slices))] for kind in ("csv", "plain", "gzip")
        }
        self.files["packed"] = [Path(str(piece.path(folder, piece.shards[0].records))) for piece in part.slices]
        for at, piece in enumerate(part.slices):
            rows = part.rows.slice(at * part.slices[0].rows, piece.rows).select([*VALUES, *NUMERIC, "_label_click"])
            pyarrow.csv.write_csv(rows, self.files["csv"][at], pyarrow.csv.WriteOptions(include_header=False))
            examples = [example(row) for row in rows.rename_columns({"_label_click": "clicked"}).to_pylist()]
            for kind, compression in (("plain", ""), ("gzip", "GZIP")):
                with tf.io.TFRecordWriter(str(self.files[kind][at]), compression) as writer:
                    for serialised in examples:
                        writer.write(serialised)

    def raw(self, threads: int | None) -> tf.data.Dataset:
        def prepare(line: tf.Tensor) -> Sample:
            cells = tf.io.decode_csv(line, [""] * len(VALUES) + [0.0] * (len(NUMERIC) + 1))
            hashes = tf.bitcast(tf.fingerprint(tf.stack(cells[: len(VALUES)])), tf.int64)
            keys = tf.bitwise.bitwise_xor(hashes, tf.constant([salt(name) for name in VALUES], tf.int64))
            return (self._index.lookup(keys), tf.stack(cells[len(VALUES) : -1])), cells[-1]

        lines = tf.data.TextLineDataset(list(map(str, self.files["csv"])))
        return as_written(lines.map(prepare, num_parallel_calls=threads).batch(BATCH_SIZE))

    def examples(self, kind: str, batch_first: bool) -> tf.data.Dataset:
        def parse(serialised: tf.Tensor) -> Sample:
            parsed = (tf.io.parse_example if batch_first else tf.io.parse_single_example)(serialised, _FEATURES)
            keys, numbers = (tf.stack([parsed[name] for name in names], -1) for names in (VALUES, NUMERIC))
            return (self._index.lookup(keys), numbers), tf.cast(parsed["clicked"], tf.float32)

        files, compression = list(map(str, self.files[kind])), "GZIP" if kind == "gzip" else ""
        # Read in parallel, a batch at a time: handing single records between threads costs more than it gains.
        if batch_first:
            read = tf.data.Dataset.from_tensor_slices(files).interleave(
                lambda file: tf.data.TFRecordDataset(file, compression).batch(BATCH_SIZE),
                cycle_length=THREADS,
                num_parallel_calls=THREADS,
            )
            return as_written(read.map(parse, THREADS).prefetch(2))
        return as_written(tf.data.TFRecordDataset(files, compression).map(parse, THREADS).batch(BATCH_SIZE).prefetch(2))

    def production(self) -> tf.data.Dataset:
        return input_pipeline(SCHEMA, keep_negatives=1).batches(
            self._folder, self._part.slices, KeyMap(SCHEMA.fields, vocabulary()[0]), BATCH_SIZE
        )

    def packed(self) -> tf.data.Dataset:
        indices = tf.concat([tf.zeros([SCHEMA.fields], tf.int32), vocabulary()[1]], 0)

        def by_feature(batch: Batch) -> Sample:
            ids = tf.gather(tf.gather(indices, batch.inputs.rows), batch.inputs.singles)
            return (ids, batch.inputs.numbers), batch.labels[:, 0]

        return self.production().map(by_feature).prefetch(2)
