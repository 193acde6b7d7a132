"""Training straight from Parquet through the production encoder and step, beside training from records."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from benchmarks.ladder import input_alone
from benchmarks.ours import Ours
from benchmarks.race import Figures, Rounds, race, with_first_auc
from benchmarks.workload import BATCH_SIZE, SCHEMA, Scale, make_part
from freshrank.records.packing import Packer, Record
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training.trainer import Schedule

ARROW_BATCH = 8 * BATCH_SIZE


def run(folder: Path, scale: Scale) -> Rounds:
    rows, logs = scale.batches(48), folder / "logs.parquet"
    train, holdout = make_part(folder, 0, rows), make_part(folder, 1, scale.batches(25))
    pq.write_table(train.rows.select([*SCHEMA.inputs, "_label_click"]), logs)

    def by_arrow_batch() -> Iterator[pa.Table]:
        return (pa.table(batch) for batch in pq.ParquetFile(logs).iter_batches(ARROW_BATCH))

    def by_row() -> Iterator[pa.Table]:
        held = []
        for row in (row for table in by_arrow_batch() for row in table.to_pylist()):
            held.append(row)
            if len(held) == BATCH_SIZE:
                yield pa.Table.from_pylist(held)
                held = []

    def contender(name: str, tables: Callable[[], Iterator[pa.Table]] | None) -> Callable[[], Figures]:
        # With no key counts to plan passes from, a stream needs the whole table on the device. All get that.
        ours = Ours(folder / name, folder, train.slices, holdout.slices)
        key_map, everything = ours.table.key_map, np.arange(ours.table.key_map.rows)
        ours.trainer.load(ours.table.read(everything))
        if tables:
            dataset = input_pipeline(SCHEMA, 1).batches_of(_encoded(tables), rows // BATCH_SIZE, key_map, BATCH_SIZE)
        else:
            dataset = input_pipeline(SCHEMA, 1).batches(folder, train.slices, key_map, BATCH_SIZE)

        def learn() -> Figures:
            alone, done = input_alone(dataset, rows, scale), ours.trainer.learn(dataset, Schedule(BATCH_SIZE, rows))
            return {"input_speed": alone, "speed": rows / done.seconds, "waiting": done.waited / done.seconds}

        def auc() -> float:
            ours.table.write(everything, learnt := ours.trainer.unload())
            ours.trainer.load(learnt)
            return ours.auc()

        return with_first_auc(learn, auc)

    sources = {"records": None, "Arrow batches from Parquet": by_arrow_batch, "rows from Parquet, rebatched": by_row}
    return race({name: contender(name, tables) for name, tables in sources.items()}, scale.rounds)


def _serialised(record: Record) -> bytes:
    features = {name: {"bytes_list": {"value": [values.tobytes()]}} for name, values in record.items()}
    return bytes(tf.train.Example(features={"feature": features}).SerializeToString())


def _encoded(tables: Callable[[], Iterator[pa.Table]]) -> tf.data.Dataset:
    def records() -> Iterator[bytes]:
        for table in tables():
            yield from map(_serialised, Packer(table, SCHEMA).records())

    return tf.data.Dataset.from_generator(records, output_signature=tf.TensorSpec([], tf.string))
