"""Wide & Deep as it is usually written: one `Embedding` a feature, and Adam."""

import ctypes
import platform

import keras
import numpy as np
import tensorflow as tf

from benchmarks.workload import SPEC, Part
from freshrank.evaluation.scoreboard import auc
from freshrank.evaluation.scored import Array
from freshrank_jobs.simulate.reference import NUMERIC, VALUES


def stock_model(train: Part) -> keras.Model:
    """The model takes vocabulary indices and raw numbers."""
    keras.utils.set_random_seed(0)
    ids, raw = keras.Input((len(VALUES),), dtype="int32"), keras.Input((len(NUMERIC),))
    logs = np.log1p(train.numbers())
    numbers = keras.layers.Normalization(mean=logs.mean(0), variance=logs.var(0))(keras.ops.log1p(raw))
    # A row's last entry is its wide weight. A second `Embedding` for each feature would be slower.
    width = SPEC.model.embedding_dim + 1
    rows = [keras.layers.Embedding(size, width)(ids[:, at]) for at, size in enumerate(VALUES.values())]
    deep = keras.layers.Concatenate()([*(row[:, :-1] for row in rows), numbers])
    for units in SPEC.model.hidden:
        deep = keras.layers.Dense(units, "relu")(deep)
    parts = [*(row[:, -1:] for row in rows), keras.layers.Dense(1)(numbers), keras.layers.Dense(1)(deep)]
    model = keras.Model((ids, raw), keras.layers.Add()(parts))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def stock_auc(model: keras.Model, holdout: Part) -> float:
    scores: Array = model((holdout.ids(), holdout.numbers())).numpy()
    return auc(holdout.labels, scores[:, 0])


def as_written(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Without the threads and prefetching that TensorFlow adds unasked, and without its tuner.

    The tuner sleeps for twice as long each time, up to a minute, and the end of a pass can wait for it to wake.
    That would be charged to the baseline.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def keep_freed_memory() -> None:
    """Adam makes table-sized temporaries. Where page faults are dear, they halve the baseline's speed unless
    the allocator is told to keep what is freed. That flatters us, so it is told."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
