"""Whole passes over slices: learn them, or score them. Either reads exactly the rows that were published."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import FreshrankError
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Slice
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank_models.input_pipeline import batches
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import Progress, Trainer

SCORING_BATCH = 4096


def new_ranker(records: Path, slices: Sequence[Slice], schema: Schema, model: Model) -> Ranker:
    """An untrained model whose keys, scaling and base rates come from these slices alone."""
    counts = merge_counts(KeyCounts.read(part.path(records, s.key_counts)) for part in slices for s in part.shards)
    shards = [shard for part in slices for shard in part.shards]
    rates = (np.sum([shard.positives for shard in shards], 0) + 0.5) / (sum(shard.rows for shard in shards) + 1)
    moments = Moments.merge(shard.moments for shard in shards)
    return Ranker.untrained(schema, model, KeyMap.admit(schema.fields, counts), moments, rates)


def learn(
    trainer: Trainer,
    records: Path,
    slices: Sequence[Slice],
    batch_size: int,
    report: Callable[[Progress], None] | None = None,
) -> Progress:
    ranker = trainer.ranker
    with _naming_damage(records, slices):
        progress = trainer.learn(batches(records, slices, ranker.schema, ranker.key_map, batch_size), report)
        _expect_all(progress.rows, slices)
    return progress


def score(ranker: Ranker, records: Path, slices: Sequence[Slice]) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Labels and scores, each [rows, labels]. The order of rows is the same for every model."""
    dataset = batches(records, slices, ranker.schema, ranker.key_map, SCORING_BATCH)
    scores = tf.function(ranker.scores, [dataset.element_spec.inputs], autograph=False)
    with _naming_damage(records, slices):
        parts = [(batch.labels.numpy() > 0, scores(batch.inputs).numpy()) for batch in dataset]
        _expect_all(sum(len(labels) for labels, _ in parts), slices)
    return np.concatenate([labels for labels, _ in parts]), np.concatenate([values for _, values in parts])


class _MiscountError(FreshrankError):
    pass


def _expect_all(rows: int, slices: Sequence[Slice]) -> None:
    expected = sum(part.rows for part in slices)
    if rows != expected:
        raise _MiscountError(f"Read {rows:,} rows where the manifests list {expected:,}. Run the day again.")


@contextmanager
def _naming_damage(records: Path, slices: Sequence[Slice]) -> Iterator[None]:
    """TensorFlow reports a corrupt record without its file, and a cleanly truncated file not at all."""
    try:
        yield
    except (tf.errors.OpError, _MiscountError):
        for part in slices:
            part.verify(records)
        raise
