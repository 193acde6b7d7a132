"""Measures each step from reading raw logs on one thread to the production input pipeline."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensorflow as tf

from benchmarks.ladder_inputs import Inputs
from benchmarks.ours import Ours
from benchmarks.race import Figures, Rounds, race, with_first_auc
from benchmarks.stock_keras import keep_freed_memory, stock_auc, stock_model
from benchmarks.workload import BATCH_SIZE, Part, Scale, make_part
from freshrank_models.inputs.pipeline import THREADS

GZIP_EXAMPLES = "beside it: rung 5 with gzip"


def run(folder: Path, scale: Scale) -> Rounds:
    keep_freed_memory()
    rows = 2 * scale.batches(16)
    train, holdout = make_part(folder, 0, rows, 2), make_part(folder, 1, scale.batches(25))
    inputs, stock, ours = (
        Inputs(folder, train),
        _Stock(train, holdout),
        Ours(folder / "ours", folder, train.slices, holdout.slices),
    )

    def rung(kind: str, dataset: tf.data.Dataset, learn: Callable[[], Figures]) -> Callable[[], Figures]:
        size = sum(path.stat().st_size for path in inputs.files[kind]) / rows
        return lambda: {"input_speed": input_alone(dataset, rows, scale), **learn(), "bytes": size}

    lower = {
        "1 raw logs, one thread": ("csv", inputs.raw(None)),
        "2 parallel preparation": ("csv", inputs.raw(THREADS)),
        "3 prefetch": ("csv", inputs.raw(THREADS).prefetch(2)),
        "4 TFRecords": ("plain", inputs.examples("plain", batch_first=False)),
        "5 batch before map": ("plain", inputs.examples("plain", batch_first=True)),
        "6 packed, gzip records": ("packed", inputs.packed()),
    }
    rungs = {
        name: rung(kind, dataset, with_first_auc(partial(stock.learn, dataset, rows), stock.auc))
        for name, (kind, dataset) in lower.items()
    }
    rungs["7 one sparse table"] = rung("packed", inputs.production(), with_first_auc(ours.learn, ours.auc))
    rungs[GZIP_EXAMPLES] = rung("gzip", inputs.examples("gzip", batch_first=True), dict)
    counts = sum(shard.key_counts.size for part in train.slices for shard in part.shards) / rows
    return race(rungs, scale.rounds) | {"beside it: the key counts": {"bytes": [counts]}}


def input_alone(dataset: tf.data.Dataset, rows: int, scale: Scale) -> float:
    """Measure samples a second after the first batch, over all the rows and for at least a few seconds."""
    endless = iter(dataset.repeat())
    next(endless)
    started, done = time.perf_counter(), 0
    while done < rows or time.perf_counter() - started < 3 * scale.share:
        next(endless)
        done += BATCH_SIZE
    return done / (time.perf_counter() - started)


class _Stock:
    """One model serves all the lower rungs, and is put back as it was before each."""

    def __init__(self, train: Part, holdout: Part) -> None:
        self._model, self._holdout = stock_model(train), holdout
        self._model.optimizer.build(self._model.trainable_variables)
        self._state = [*self._model.variables, *self._model.optimizer.variables]
        self._initial = [variable.numpy() for variable in self._state]
        self._step = tf.function(self._model.train_step)

    def learn(self, dataset: tf.data.Dataset, rows: int) -> Figures:
        for variable, value in zip(self._state, self._initial, strict=True):
            variable.assign(value)
        started, stepping = time.perf_counter(), 0.0
        for batch in dataset:
            ready = time.perf_counter()
            self._step(batch)["loss"].numpy()
            stepping += time.perf_counter() - ready
        seconds = time.perf_counter() - started
        return {"speed": rows / seconds, "waiting": 1 - stepping / seconds}

    def auc(self) -> float:
        return stock_auc(self._model, self._holdout)
