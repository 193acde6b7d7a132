"""The time of a training step with 10 million rows in the table, against 100,000."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import BATCH_SIZE, SCHEMA, Scale
from freshrank.spec import Model
from freshrank_jobs.simulate.draws import zipf
from freshrank_jobs.simulate.reference import EXPONENT
from freshrank_models.embedding.table import Rows
from freshrank_models.inputs.batch import Batch, Inputs
from freshrank_models.ranker import Ranker
from freshrank_models.training.trainer import Schedule, Trainer


def _prepare(rows: int, steps: int) -> tuple[Trainer, tf.data.Dataset]:
    """Batches in memory, whose Zipf-distributed ids are scattered over the whole table."""
    rng, model = np.random.default_rng(0), Model()
    table = rng.random((rows, model.embedding_dim + 1), np.float32)
    table /= 100
    trainer = Trainer(Ranker(SCHEMA, model))
    trainer.load(Rows(table, np.ones_like(table)))
    shape = (steps, BATCH_SIZE, SCHEMA.fields)
    ids = rng.permutation(rows)[zipf(rng, rows, int(np.prod(shape)), EXPONENT)].reshape(shape).astype(np.int32)
    numbers = rng.random((steps, BATCH_SIZE, SCHEMA.numbers), np.float32)
    labels = (rng.random((steps, BATCH_SIZE, 1)) < 0.2).astype(np.float32)

    def to_batch(ids: tf.Tensor, numbers: tf.Tensor, labels: tf.Tensor) -> Batch:
        none = tf.zeros([BATCH_SIZE, 0], tf.int32)
        inputs = Inputs.from_table_rows(ids, tf.zeros([0], tf.int32), none, numbers, none)
        return Batch(inputs, labels, tf.ones([BATCH_SIZE]), *(tf.zeros(s, tf.int64) for s in ([BATCH_SIZE], [0, 0])))

    batches = tf.data.Dataset.from_tensor_slices((ids, numbers, labels)).map(to_batch).cache()
    trainer.learn(batches, Schedule(BATCH_SIZE, steps * BATCH_SIZE))  # Traces the graph and fills the cache.
    return trainer, batches


def run(_folder: Path, scale: Scale) -> Rounds:
    def contender(rows: int) -> Callable[[], Figures]:
        trainer, batches = _prepare(rows, steps)
        return lambda: {"speed": schedule.rows / trainer.learn(batches, schedule).seconds}

    steps = scale.batches(48) // BATCH_SIZE
    schedule = Schedule(BATCH_SIZE, steps * BATCH_SIZE)
    return race({"100,000 rows": contender(100_000), "10 million rows": contender(10_000_000)}, scale.rounds)
