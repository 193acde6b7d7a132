"""The time of a training step with 10 million rows in the table, against 100,000. Run it with `make bench`."""

import json
import statistics

import numpy as np
import tensorflow as tf

from benchmarks.workload import BATCH_SIZE, SCHEMA
from freshrank.spec import Model
from freshrank_jobs.simulate.reference import EXPONENT
from freshrank_jobs.simulate.sampling import zipf
from freshrank_models.batch import Batch, Inputs
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import Trainer

STEPS, ROUNDS = 48, 5


def prepare(rows: int) -> tuple[Trainer, tf.data.Dataset]:
    """Batches in memory, whose Zipf-distributed ids are scattered over the whole table."""
    rng, model = np.random.default_rng(0), Model()
    table = rng.random((rows, model.embedding_dim + 1), np.float32)
    table /= 100
    trainer = Trainer(Ranker(SCHEMA, model, KeyMap(SCHEMA.fields, np.arange(rows - SCHEMA.fields)), table))
    shape = (STEPS, BATCH_SIZE, SCHEMA.fields)
    ids = rng.permutation(rows)[zipf(rng, rows, int(np.prod(shape)), EXPONENT)].reshape(shape).astype(np.int32)
    numbers = rng.random((STEPS, BATCH_SIZE, SCHEMA.numbers), np.float32)
    labels = (rng.random((STEPS, BATCH_SIZE, 1)) < 0.2).astype(np.float32)

    def to_batch(ids: tf.Tensor, numbers: tf.Tensor, labels: tf.Tensor) -> Batch:
        inputs = Inputs.from_table_rows(ids, tf.zeros([0], tf.int32), tf.zeros([BATCH_SIZE, 0], tf.int32), numbers)
        return Batch(inputs, labels, tf.ones([BATCH_SIZE]), tf.zeros([BATCH_SIZE], tf.int64))

    batches = tf.data.Dataset.from_tensor_slices((ids, numbers, labels)).map(to_batch).cache()
    trainer.learn(batches, STEPS)  # Traces the graph and fills the cache.
    return trainer, batches


if __name__ == "__main__":
    contenders = {rows: prepare(rows) for rows in (100_000, 10_000_000)}
    times: dict[int, list[float]] = {rows: [] for rows in contenders}
    for _ in range(ROUNDS):
        for size, (learner, data) in contenders.items():
            times[size].append(learner.learn(data, STEPS).seconds / STEPS * 1000)
    small, large = (statistics.median(values) for values in times.values())
    print(
        json.dumps(
            {"median_ms_a_step": dict(zip(times, (small, large), strict=True)), "ratio": large / small}, indent=2
        )
    )
